//! Chooses the key range of each page of a scan. It does no I/O.
//!
//! For a read with a limit, etcd walks its index to the end of the range, so small pages over a
//! large range take quadratic time. Each range therefore ends where the keys stop sharing some
//! leading bits with its start. The count in each reply tells whether to use more bits or fewer.

use super::prefix::is_before;

/// Walking this many index entries costs etcd about as much as one more call.
const MANY_KEYS: i64 = 2048;
/// etcd's writes wait for each walk, so a range with more keys than this is narrowed in one step.
const TOO_MANY_KEYS: i64 = 8192;
const FEW_KEYS: i64 = 512;
/// A request holds both ends of its range, and the start may be a key as large as etcd allows.
const MAX_BITS: usize = 8 * 4096;

pub struct Pager {
    start: Vec<u8>,
    end: Vec<u8>,
    /// The end of the whole scan. As in etcd, a zero byte means no end.
    last_end: Vec<u8>,
    is_done: bool,
    /// How many leading bits all keys of the current range share.
    bits: usize,
    /// How many keys the current range had at its first read.
    count: Option<i64>,
    /// The bits that the next widening drops and the next narrowing adds. Each doubles on a repeat.
    widen_by: usize,
    narrow_by: usize,
    /// The bits of the last range that had to be narrowed. A widening goes at most half way back there.
    crowded_bits: usize,
}

impl Pager {
    pub fn new(start: Vec<u8>, end: Vec<u8>) -> Self {
        let last_end = end.clone();
        let is_done = !is_before(&start, &end);
        Self {
            start,
            end,
            last_end,
            is_done,
            bits: 0,
            count: None,
            widen_by: 1,
            narrow_by: 1,
            crowded_bits: 0,
        }
    }

    /// What to read next. The first range is the whole scan.
    pub fn range(&self) -> Option<(&[u8], &[u8])> {
        (!self.is_done && is_before(&self.start, &self.last_end))
            .then_some((&self.start, &self.end))
    }

    /// Moves past a reply: its `keys`, whether the range has `more`, and the range's `count` of keys.
    pub fn advance(&mut self, keys: &[&[u8]], more: bool, count: i64) {
        let first_count = *self.count.get_or_insert(count);
        if let Some(last) = keys.last().filter(|_| more) {
            self.start = [last, &[0][..]].concat();
            self.widen_by = 1;
            if count > MANY_KEYS {
                // With more bits than half a page shares, pages would not fill.
                let shared = shared_bits(keys[(keys.len() - 1) / 2], last);
                let wanted =
                    if count > TOO_MANY_KEYS { shared } else { self.bits + self.narrow_by };
                self.crowded_bits = self.bits;
                self.set_bits(wanted.min(shared).max(self.bits + 1));
                self.narrow_by = (self.narrow_by * 2).min(MAX_BITS);
            }
        } else {
            self.is_done = self.end == self.last_end;
            self.start = std::mem::take(&mut self.end);
            let most = (self.bits.saturating_sub(self.crowded_bits) / 2).max(1);
            let dropped = if first_count < FEW_KEYS { self.widen_by.min(most) } else { 0 };
            (self.widen_by, self.narrow_by) = ((dropped * 2).clamp(1, MAX_BITS), 1);
            self.set_bits(self.bits.saturating_sub(dropped));
            if self.bits <= self.crowded_bits {
                self.crowded_bits = 0;
            }
        }
    }

    fn set_bits(&mut self, bits: usize) {
        self.bits = bits.min(MAX_BITS);
        let end = prefix_end(&self.start, self.bits).filter(|end| is_before(end, &self.last_end));
        self.end = end.unwrap_or_else(|| self.last_end.clone());
        self.count = None;
    }
}

fn shared_bits(a: &[u8], b: &[u8]) -> usize {
    let bytes = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let differing = a.get(bytes).zip(b.get(bytes));
    bytes * 8 + differing.map_or(0, |(a, b)| (a ^ b).leading_zeros() as usize)
}

/// The first key above all that begin with the first `bits` of `key`, padded with zeros.
fn prefix_end(key: &[u8], bits: usize) -> Option<Vec<u8>> {
    let mut end: Vec<u8> =
        key.iter().copied().chain(std::iter::repeat(0)).take(bits.div_ceil(8)).collect();
    *end.last_mut()? |= (1 << (bits.next_multiple_of(8) - bits)) - 1;
    while end.pop_if(|byte| *byte == u8::MAX).is_some() {}
    *end.last_mut()? += 1;
    Some(end)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Pages through `keys`, checks that each comes once, and counts the reads and the index entries walked.
    fn scan(keys: impl IntoIterator<Item = Vec<u8>>, limit: usize) -> (usize, usize) {
        let mut keys: Vec<_> = keys.into_iter().map(|key| [b"/t/", &key[..]].concat()).collect();
        keys.sort();
        keys.dedup();
        let mut pager = Pager::new(b"/t/".into(), b"/t0".into());
        let (mut seen, mut reads, mut walked) = (0, 0, 0);
        while let Some((start, end)) = pager.range() {
            assert!(start < end && end <= &b"/t0"[..] && end.len() <= MAX_BITS / 8);
            let [from, to] = [start, end].map(|bound| keys.partition_point(|key| &key[..] < bound));
            assert_eq!(from, seen);
            let page: Vec<&[u8]> = keys[from..to].iter().take(limit).map(Vec::as_slice).collect();
            (seen, reads, walked) = (seen + page.len(), reads + 1, walked + to - from);
            pager.advance(&page, seen < to, (to - from) as i64);
        }
        assert_eq!(seen, keys.len());
        (reads, walked)
    }

    #[test]
    fn the_cost_is_linear_for_usual_shapes_of_keys() {
        const KEYS: u64 = 100_000;
        fn hash(n: u64) -> u64 {
            n.wrapping_mul(0x9e37_79b9_7f4a_7c15)
        }
        let shapes: [fn(u64) -> Vec<u8>; 6] = [
            |n| n.to_string().into(),
            |n| format!("{}/{n:020}", "long".repeat(50)).into(),
            |n| format!("{:016x}", hash(n)).into(),
            |n| hash(n).to_be_bytes().into(),
            |n| format!("registry/kind-{}/team-{}/web-{:x}", n % 7, n % 300, hash(n)).into(),
            |n| format!("nodes/{:x}/a/long/path/to/{}", hash(n / 100), n % 100).into(),
        ];
        let costs = shapes.map(|shape| scan((0..KEYS).map(shape), 64));
        // Plain paging takes 1,563 reads, and walks 78 million entries.
        assert!(
            costs.iter().all(|(reads, walked)| *reads < 2200 && *walked < 2_000_000),
            "{costs:?}"
        );
    }

    #[test]
    fn a_scan_with_no_end_reads_the_lowest_and_the_highest_keys() {
        let stems = [vec![0], vec![b'/'], vec![0xff; 40]];
        let key = |n: usize| [&stems[n % 3][..], &n.to_be_bytes()[6..]].concat();
        let mut keys: Vec<_> = (0..9000).map(key).chain(stems.clone()).collect();
        keys.sort();
        let (mut pager, mut seen) = (Pager::new(vec![0], vec![0]), 0);
        while let Some((start, end)) = pager.range() {
            assert_eq!(keys.partition_point(|key| &key[..] < start), seen);
            let to = keys.partition_point(|key| is_before(key, end));
            let page: Vec<&[u8]> = keys[seen..to].iter().take(64).map(Vec::as_slice).collect();
            pager.advance(&page, seen + page.len() < to, (to - seen) as i64);
            seen += page.len();
        }
        assert_eq!(seen, keys.len());
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]

        #[test]
        fn every_key_is_read_once(
            stems in prop::collection::vec(prop::collection::vec(prop::sample::select(vec![0u8, 1, 0x7f, 0xff]), 0..5), 1..8),
            padding in prop::sample::select(vec![0, 5000]),
            limit in 1usize..64,
        ) {
            let key = |n: usize| [&stems[n % stems.len()][..], &vec![0xff; padding], &n.to_le_bytes()[..2]].concat();
            scan((0..3000).map(key).chain(stems.clone()), limit);
        }
    }
}
