//! Turns the outcome of a reconcile into the conditions that every kind has.
//!
//! `Stalled` and `Reconciling` follow kstatus, which Flux reads: each is present only while it is true.

use api::{
    ConditionStatus, ConditionType, ConditionUpdate, Conditions, DEADLINE_EXCEEDED, Reason, Status,
    names,
};

use super::{Kind, Outcome, PendingEvent, ReconcileError, Scope};

/// Writes the status, and emits an Event if the reason of `Ready` has changed.
pub async fn report<K: Kind>(
    scope: &mut Scope<'_, K>,
    outcome: &Outcome<String>,
    is_paused: bool,
) -> Outcome<()> {
    let (ready, warning): (ConditionUpdate, bool) = match outcome {
        _ if scope.is_released => return Ok(()),
        _ if is_paused => return report_paused(scope).await,
        Ok(message) => (ConditionStatus::True.because("Ready", message), false),
        Err(ReconcileError::Waiting(problem)) => (problem.into(), false),
        Err(ReconcileError::Stalled(problem)) => (problem.into(), true),
        Err(ReconcileError::Transient(problem)) if scope.is_last_try => (problem.into(), true),
        Err(_) => return Ok(()),
    };
    let is_new = scope.status.conditions().ready_reason() != Some(ready.reason);
    let event = PendingEvent { warning, reason: ready.reason, message: ready.message.clone() };
    scope.set(ConditionType::Ready, ready);
    let generation = scope.object.meta().generation;
    let conditions = scope.status.conditions_mut();
    conditions.remove(ConditionType::Paused);
    set_kstatus(conditions, outcome);
    scope.status.observe(generation);
    if let Err(error) = scope.save_status().await {
        if let Some(problem) = error.problem().filter(|_| scope.is_last_try) {
            tracing::warn!(kind = K::NAME, object = %scope.key, "{}", problem.message);
        }
        return Err(error);
    }
    if is_new && !scope.events.iter().any(|earlier| earlier.reason == event.reason) {
        scope.emit(event);
    }
    Ok(())
}

/// Nothing checks a paused object, so it cannot stay Ready. `Ready=False` stays, since its reason is still needed.
async fn report_paused<K: Kind>(scope: &mut Scope<'_, K>) -> Outcome<()> {
    const REASON: &str = "ReconcilePaused";
    let message = format!(
        "the operator leaves this {} alone, and does not finish its deletion, until the annotation {} is removed",
        K::NAME,
        names::PAUSED
    );
    if !scope.status.conditions().is(ConditionType::Ready, ConditionStatus::False) {
        scope.set(ConditionType::Ready, ConditionStatus::Unknown.because(REASON, &message));
    }
    scope.set(ConditionType::Paused, ConditionStatus::True.because(REASON, message));
    scope.status.conditions_mut().remove(ConditionType::Reconciling);
    scope.save_status().await
}

/// Sets `Stalled` or `Reconciling`, with the reason and message of the condition that causes it.
fn set_kstatus(conditions: &mut Conditions, outcome: &Outcome<String>) {
    use ConditionType::{Progressing, Ready, Reconciling, Stalled};
    let is_overdue = conditions.get(Progressing).is_some_and(|it| it.reason == DEADLINE_EXCEEDED);
    let (stalled, reconciling) = match outcome {
        Err(ReconcileError::Stalled(problem)) if !can_resolve_itself(problem.reason) => {
            (Some(Ready), None)
        }
        _ if is_overdue => (Some(Progressing), None),
        _ if conditions.is(Progressing, ConditionStatus::True) => (None, Some(Progressing)),
        // A cluster that is scaled to zero is not Ready, and has no work left.
        Err(_) if conditions.ready_reason() != Some(Reason::Paused.into()) => (None, Some(Ready)),
        _ => (None, None),
    };
    conditions.derive(Stalled, stalled);
    conditions.derive(Reconciling, reconciling);
}

/// Outages, and objects that the same rollout may be about to create, must not fail that rollout.
fn can_resolve_itself(reason: Reason) -> bool {
    use Reason::*;
    matches!(reason, SecretNotFound | CertificatesNotConfigured | StoreNotFound)
        || matches!(reason, Unreachable | NoQuorum | AlarmActive | Paused)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_needs_a_person_is_stalled_and_at_most_one_condition_is_set() {
        use ReconcileError::{Stalled, Transient, Waiting};
        let (rolling, overdue) = (
            Some(ConditionStatus::True.because("Updating", "")),
            Some(ConditionStatus::False.because(DEADLINE_EXCEEDED, "")),
        );
        let failed =
            |kind: fn(_) -> ReconcileError, reason: Reason| Err(kind(reason.because("why")));
        // One list for all rows, so that each also has to remove what the row before has set.
        let mut conditions = Conditions::default();
        for (outcome, progressing, expected) in [
            (failed(Stalled, Reason::InvalidSpec), rolling.clone(), "Stalled InvalidSpec"),
            (failed(Stalled, Reason::SecretNotFound), None, "Reconciling SecretNotFound"),
            (failed(Stalled, Reason::DataLost), None, "Stalled DataLost"),
            (Ok(String::new()), None, ""),
            (failed(Stalled, Reason::Unreachable), None, "Reconciling Unreachable"),
            (failed(Waiting, Reason::TenantNotFound), None, "Reconciling TenantNotFound"),
            (failed(Transient, Reason::DeletionBlocked), None, "Reconciling DeletionBlocked"),
            (failed(Waiting, Reason::Paused), None, ""),
            (Ok(String::new()), rolling, "Reconciling Updating"),
            (Ok(String::new()), overdue, "Stalled DeadlineExceeded"),
        ] {
            let ready = outcome.as_ref().err().and_then(ReconcileError::problem).map(Into::into);
            let ready = ready.unwrap_or(ConditionStatus::True.because("Ready", ""));
            conditions.set(ConditionType::Ready, ready, Some(1));
            conditions.remove(ConditionType::Progressing);
            progressing
                .into_iter()
                .for_each(|it| conditions.set(ConditionType::Progressing, it, Some(1)));
            set_kstatus(&mut conditions, &outcome);
            let set =
                [ConditionType::Stalled, ConditionType::Reconciling].map(|it| conditions.get(it));
            let set = set.iter().flatten().inspect(|it| assert_eq!(it.status, "True"));
            let set: Vec<_> = set.map(|it| format!("{} {}", it.type_, it.reason)).collect();
            assert_eq!(set.join(","), expected, "{outcome:?}");
        }
    }
}
