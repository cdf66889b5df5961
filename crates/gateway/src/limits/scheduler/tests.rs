use std::future::ready;
use std::sync::atomic::AtomicU64;

use futures::FutureExt;
use futures::future::join_all;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_flood_never_holds_back_a_first_call_and_two_floods_share_by_turns() {
    let scheduler = Scheduler::default();
    let tenants: [Queues; 3] = Default::default();
    let done = [0, 0].map(AtomicU64::new);
    let client = async |tenant: usize| {
        loop {
            let turn =
                scheduler.admit(&tenants[tenant], (32, Kind::Write), ready(())).await.unwrap();
            tokio::time::sleep(Duration::from_millis(10)).await;
            turn.finish(32);
            done[tenant].fetch_add(1, Ordering::Relaxed);
        }
    };
    let floods = join_all((0..220).map(|index| client(usize::from(index >= 200))));
    let quiet = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(scheduler.admit(&tenants[2], (1, Kind::Write), ready(())).now_or_never().is_some());
    };
    tokio::select! { _ = floods => {}, () = quiet => {} }
    let [many, few] = done.map(AtomicU64::into_inner);
    assert!(many + few <= 800 && few * 10 >= many * 9, "{many} and {few}");
}

fn raise_pressure(scheduler: &Scheduler) {
    (0..30).for_each(|_| scheduler.pressure.lock().observe(MAX_REST, true, true, Instant::now()));
}

/// Returns when each of four calls began, in whole seconds, under the most pressure.
async fn starts_under_pressure(
    scheduler: &Scheduler,
    call: (u32, Kind),
    watchers: usize,
    is_given_up: bool,
) -> Vec<u64> {
    let (queues, began) = (Queues::default(), Instant::now());
    let cause_events =
        || (0..watchers).for_each(|_| queues.fan_out.lock().add(0, 1, Instant::now()));
    let call = async |_| {
        let turn = scheduler.admit(&queues, call, ready(())).await.unwrap();
        let start = began.elapsed().as_secs();
        tokio::time::sleep(Duration::from_millis(50)).await;
        raise_pressure(scheduler);
        if !is_given_up {
            turn.finish(call.0);
        }
        cause_events();
        start
    };
    raise_pressure(scheduler);
    cause_events();
    join_all((0..4).map(call)).await
}

#[tokio::test(start_paused = true)]
async fn each_huge_call_and_each_write_with_very_many_events_is_followed_by_a_rest() {
    for (call, watchers, is_given_up, starts) in [
        ((WINDOW, Kind::Read), 0, false, [0, 4, 8, 12]),
        ((WINDOW, Kind::Read), 0, true, [0, 4, 8, 12]),
        ((1, Kind::Write), 5000, false, [0, 4, 8, 12]),
        ((1, Kind::Write), 1, false, [0; 4]),
        ((1, Kind::Lease), 5000, false, [0; 4]),
    ] {
        assert_eq!(
            starts_under_pressure(&Scheduler::default(), call, watchers, is_given_up).await,
            starts
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_pressure_that_a_flood_causes_holds_back_no_other_tenant() {
    for (call, watchers) in [((WINDOW, Kind::Read), 0), ((1, Kind::Write), 500)] {
        let scheduler = Scheduler::default();
        scheduler.charge(&Queues::default(), 10_000, Instant::now());
        assert_eq!(starts_under_pressure(&scheduler, call, watchers, false).await, [0; 4]);
    }
}

/// An etcd that takes longer for each call in flight. The tenant 0 floods it, and `quiet` starts a call
/// every 5 ms, whatever became of the last. Returns the slowest of its last calls, and the pressure.
async fn beside_a_flood(quiet: usize) -> (u128, f64) {
    let (scheduler, tenants) = (Scheduler::default(), <[Queues; 2]>::default());
    let in_flight = AtomicU64::new(0);
    let call = async |tenant: usize| {
        let began = Instant::now();
        let turn = scheduler.admit(&tenants[tenant], (1, Kind::Write), ready(())).await.unwrap();
        let others = in_flight.fetch_add(1, Ordering::Relaxed);
        tokio::time::sleep(Duration::from_millis(2 + others / 4)).await;
        in_flight.fetch_sub(1, Ordering::Relaxed);
        turn.finish(1);
        began.elapsed().as_millis()
    };
    let flood = join_all((0..256).map(async |_| {
        loop {
            call(0).await;
        }
    }));
    let calls = join_all((0..2000).map(async |index| {
        tokio::time::sleep(Duration::from_millis(5) * index).await;
        call(quiet).await
    }));
    let times = tokio::select! { _ = flood => vec![], times = calls => times };
    (*times[1000..].iter().max().unwrap(), scheduler.pressure())
}

#[tokio::test(start_paused = true)]
async fn a_tenant_whose_calls_overlap_is_protected_and_one_that_slows_itself_is_not() {
    let ((slowest, _), (_, pressure)) = (beside_a_flood(1).await, beside_a_flood(0).await);
    assert!(slowest <= 4 && pressure == 1.0, "{slowest} ms, and a pressure of {pressure}");
}

#[tokio::test]
async fn a_tenant_whose_further_calls_are_few_but_slow_is_busy() {
    let (scheduler, queues) = (Scheduler::default(), Queues::default());
    let admit = async || scheduler.admit(&queues, (1, Kind::Read), ready(())).await.unwrap();
    let twice = || [(); 2].map(|()| queues.take_seen(Instant::now()).is_busy);
    let _first = admit().await;
    assert_eq!(twice(), [false, false]);
    let _second = admit().await;
    assert_eq!(twice(), [false, true]);
}

#[test]
fn a_call_rests_for_the_windows_that_it_could_not_take() {
    let took = Duration::from_millis(10);
    assert_eq!((rest_after(9999, took, 1.0), rest_after(9999, took, 3.0)), (None, Some(took * 2)));
}
