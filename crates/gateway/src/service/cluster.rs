//! What a client learns of its cluster: one member, which is the gateway, and the tenant's own size.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::Caller;
use super::moves::following;
use crate::wire::{
    AlarmRequest, AuthStatusResponse, Empty, HeaderOnly, Member, MemberListResponse,
    ResponseHeader, StatusResponse,
};
use crate::{Result, errors};

/// Clients call Status as a health check, so it does not wait for the scan of a large tenant.
const SIZE_WAIT: Duration = Duration::from_secs(1);
const SIZE_REST: u32 = 99;

impl MemberListResponse {
    /// `authority` is the address that the client has dialled, and so one that it can reach.
    pub(crate) fn of(caller: Option<&Caller>, authority: &str) -> Self {
        let id = caller.map_or(1, |caller| caller.tenant.member_id());
        let member = Member {
            id,
            name: "gateway".to_owned(),
            client_urls: vec![format!("https://{authority}")],
        };
        Self { header: caller.and_then(|caller| caller.tenant.header(0)), members: vec![member] }
    }
}

impl Caller {
    pub async fn status(&self, _: Empty) -> Result<StatusResponse> {
        following!(self, |caller| caller.status_here().await)
    }

    async fn current_header(&self) -> Result<Option<ResponseHeader>> {
        following!(self, |caller| caller.confirm().await.map(|it| caller.tenant.header(it)))
    }

    async fn status_here(&self) -> Result<StatusResponse> {
        let (revision, activity) = (self.confirm().await?, self.tenant.activity());
        let is_due = activity.size.lock().is_none_or(|last| last.next(SIZE_REST) <= Instant::now());
        if is_due && let Ok(measuring) = Arc::clone(&activity.measuring).try_lock_owned() {
            let caller = self.duplicate();
            let scan = tokio::spawn(async move {
                (caller.measure(Instant::now(), None).await.is_ok(), drop(measuring))
            });
            let _ = timeout(SIZE_WAIT, scan).await;
        }
        // No etcd is empty, and some clients divide by its size.
        let size = activity.size.lock().map_or(0, |it| it.bytes).max(1);
        let index = self.tenant.keys.revision_out(revision).unsigned_abs();
        let quota = self.gate()?.gate.limits.quota_bytes.unwrap_or(0);
        Ok(StatusResponse {
            header: self.tenant.header(revision),
            version: self.backend.version(),
            db_size: size,
            leader: self.tenant.member_id(),
            raft_index: index,
            raft_term: 1,
            raft_applied_index: index,
            db_size_in_use: size,
            db_size_quota: i64::try_from(quota).unwrap_or(i64::MAX),
        })
    }

    /// A tenant has no alarms. At its quota each put is refused, and nothing has to be disarmed.
    pub async fn alarm(&self, request: AlarmRequest) -> Result<HeaderOnly> {
        if request.action != 0 {
            return Err(errors::PERMISSION_DENIED.into());
        }
        Ok(HeaderOnly { header: self.current_header().await? })
    }

    pub async fn auth_status(&self, _: Empty) -> Result<AuthStatusResponse> {
        let header = self.current_header().await?;
        Ok(AuthStatusResponse { header, enabled: true, auth_revision: 1 })
    }
}
