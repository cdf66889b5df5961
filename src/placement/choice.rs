//! Picks the cluster with the most room. Pure.

use api::ObjectKey;

/// What a cluster with no `maxTenants` is measured against.
const USUAL_TENANTS: i64 = 1000;
/// The rest of etcd's quota is for the tenants that it has.
const MAX_FILLED: f64 = 0.8;

pub struct Room {
    /// The bytes of etcd's quota that would be in use with the tenant.
    pub used: i64,
    pub quota: i64,
    pub max_tenants: Option<i64>,
}

pub struct Candidate {
    pub cluster: ObjectKey,
    /// Or why it cannot take the tenant.
    pub room: Result<Room, String>,
    pub tenants: i64,
}

impl Candidate {
    /// Counts one more tenant. `coming` is what it has yet to take of the cluster's space.
    pub fn add(&mut self, coming: i64) {
        self.tenants += 1;
        self.room.iter_mut().for_each(|room| room.used = room.used.saturating_add(coming));
    }

    /// The shares of its space and of its tenants that would be taken, added up.
    fn load(&self) -> Result<f64, String> {
        let Room { used, quota, max_tenants } = *self.room.as_ref()?;
        let filled = used as f64 / quota as f64;
        match max_tenants {
            Some(most) if self.tenants >= most => {
                Err(format!("has reached its maxTenants of {most}"))
            }
            _ if filled > MAX_FILLED => {
                Err(format!("would use over {:.0}% of its space", 100.0 * MAX_FILLED))
            }
            _ => {
                Ok(filled + (self.tenants + 1) as f64 / max_tenants.unwrap_or(USUAL_TENANTS) as f64)
            }
        }
    }
}

/// The error gives each candidate's reason.
pub fn best<'a>(candidates: impl IntoIterator<Item = &'a Candidate>) -> Result<ObjectKey, String> {
    let mut loads = Vec::from_iter(candidates.into_iter().map(|it| (&it.cluster, it.load())));
    loads.sort_by_key(|(cluster, _)| *cluster);
    let usable = loads.iter().filter_map(|(cluster, load)| Some((*cluster, *load.as_ref().ok()?)));
    if let Some((cluster, _)) = usable.min_by(|a, b| a.1.total_cmp(&b.1)) {
        return Ok(cluster.clone());
    }
    let reasons = loads
        .iter()
        .filter_map(|(cluster, load)| Some(format!("{cluster} {}", load.as_ref().err()?)));
    Err(match Vec::from_iter(reasons).join("; ") {
        reasons if reasons.is_empty() => {
            "no EtcdCluster matches the selector; check its namespace and its labels".to_owned()
        }
        reasons => format!("no cluster can take the tenant: {reasons}"),
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// How many of `count` tenants of `size` each cluster gets. Sizes are in percent of a quota.
    fn place(rooms: &[(i64, Option<i64>)], count: usize, size: i64) -> Vec<i64> {
        let mut candidates =
            Vec::from_iter(rooms.iter().enumerate().map(|(index, &(used, max_tenants))| {
                Candidate {
                    cluster: ObjectKey::new("n", index.to_string()),
                    room: Ok(Room { used: used + size, quota: 100, max_tenants }),
                    tenants: 0,
                }
            }));
        for _ in 0..count {
            let Ok(chosen) = best(&candidates) else { break };
            candidates[chosen.name.parse::<usize>().unwrap()].add(size);
        }
        candidates.iter().map(|it| it.tenants).collect()
    }

    #[test]
    fn equal_clusters_get_equal_shares_and_a_fuller_one_gets_less() {
        assert_eq!(place(&[(1, None); 4], 1000, 0), [250; 4]);
        assert_eq!(place(&[(0, Some(300)), (0, Some(100))], 200, 0), [150, 50]);
        assert_eq!(place(&[(50, None), (25, None), (81, None)], 450, 0), [100, 350, 0]);
    }

    #[test]
    fn tenants_that_are_on_their_way_take_their_space() {
        assert_eq!(place(&[(10, None), (30, None)], 5, 25), [2, 2]);
    }

    proptest! {
        #[test]
        fn no_cluster_passes_its_limit_and_none_stays_below_it_while_tenants_wait(
            rooms in vec((0..80_i64, (0..20_i64).prop_map(Some)), 0..5), count in 0..80_usize,
        ) {
            let placed = place(&rooms, count, 0);
            prop_assert!(placed.iter().zip(&rooms).all(|(placed, room)| Some(*placed) <= room.1));
            prop_assert_eq!(placed.iter().sum::<i64>(), rooms.iter().filter_map(|it| it.1).sum::<i64>().min(count as i64));
        }
    }
}
