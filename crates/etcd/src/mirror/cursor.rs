//! Reads one side's keys in order, each with its origin.

use std::cmp::Ordering;

use etcd_client::KeyValue;
use futures::SinkExt;
use futures::StreamExt;
use futures::channel::mpsc;
use parking_lot::Mutex;

use super::layout::Layout;
use super::{Progress, Result};
use crate::Connection;
use crate::scan::Scan;

/// A key and its origin, of which at least one exists.
pub struct Pair {
    pub kv: Option<KeyValue>,
    pub origin: Option<KeyValue>,
}

/// Its scans run a page ahead.
pub struct Cursor<'a> {
    layout: &'a Layout,
    keys: Pages,
    origins: Pages,
}

struct Pages {
    pages: mpsc::Receiver<Vec<KeyValue>>,
    page: std::vec::IntoIter<KeyValue>,
}

impl<'a> Cursor<'a> {
    /// The future reads the pages. If it fails, drop the cursor: its end is then not that of the keys.
    pub fn new(
        (connection, layout): (&'a Connection, &'a Layout),
        revision: i64,
        progress: Option<&'a Mutex<Progress>>,
    ) -> (Self, impl Future<Output = Result<()>>) {
        let ((key_pages, keys), (origin_pages, origins)) = (Pages::new(), Pages::new());
        let scan = |keys| Scan::of_range(connection, keys, Some(revision));
        let origin_keys = layout.area.as_ref().map(|area| (&area.origins()).into());
        let (key_scan, origin_scan) = (scan(layout.keys.clone()), origin_keys.map(scan));
        let read_both = async move {
            let origins = read(origin_scan, origin_pages, None);
            tokio::try_join!(read(Some(key_scan), key_pages, progress), origins).map(drop)
        };
        (Self { layout, keys, origins }, read_both)
    }

    /// The client's name for the next key.
    pub async fn peek(&mut self) -> Option<&[u8]> {
        let next = [self.keys.peek().await, self.origins.peek().await];
        next.into_iter().flatten().map(|kv| self.layout.name(kv.key())).min()
    }

    /// Takes what [`Cursor::peek`] has named.
    pub fn take(&mut self) -> Pair {
        let [kv, origin] = [&self.keys, &self.origins]
            .map(|it| it.page.as_slice().first().map(|kv| self.layout.name(kv.key())));
        let order = merge_order(kv, origin).unwrap_or(Ordering::Equal);
        Pair {
            kv: order.is_le().then(|| self.keys.page.next()).flatten(),
            origin: order.is_ge().then(|| self.origins.page.next()).flatten(),
        }
    }
}

/// Which of two sorted lists has the next key. `None` once both have ended.
pub fn merge_order(left: Option<&[u8]>, right: Option<&[u8]>) -> Option<Ordering> {
    match (left, right) {
        (None, None) => None,
        (Some(left), Some(right)) => Some(left.cmp(right)),
        (Some(_), None) => Some(Ordering::Less),
        (None, Some(_)) => Some(Ordering::Greater),
    }
}

async fn read(
    scan: Option<Scan<'_>>,
    mut pages: mpsc::Sender<Vec<KeyValue>>,
    progress: Option<&Mutex<Progress>>,
) -> Result<()> {
    let Some(mut scan) = scan else { return Ok(()) };
    loop {
        let page = scan.next().await?;
        progress.iter().for_each(|progress| progress.lock().total_keys = scan.total.unwrap_or(0));
        let Some(page) = page else { return Ok(()) };
        let _ = pages.send(page).await;
    }
}

impl Pages {
    fn new() -> (mpsc::Sender<Vec<KeyValue>>, Self) {
        let (sender, pages) = mpsc::channel(0);
        (sender, Self { pages, page: Vec::new().into_iter() })
    }

    async fn peek(&mut self) -> Option<&KeyValue> {
        if self.page.as_slice().is_empty() {
            self.page = self.pages.next().await?.into_iter();
        }
        self.page.as_slice().first()
    }
}
