# A Prometheus rule file. The `max by` keeps an alert alive while the lead passes between pods.
groups:
  - name: etcdetcetc
    rules:
      - alert: EtcdetcetcNoLeader
        expr: absent(etcdetcetc_leader == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No replica of etcdetcetc leads.
          description: Clients go on working, but nothing is renewed, repaired or reported. Read the operator's log.

      - alert: EtcdetcetcReconcilesFailing
        expr: sum by (kind) (rate(etcdetcetc_reconciles_total{outcome="transient"}[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Work on {{ $labels.kind }} objects keeps failing.
          description: The conditions of the objects and the operator's log name the cause.

      - alert: EtcdetcetcWatchFailing
        expr: sum by (kind) (rate(etcdetcetc_watch_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The watch of {{ $labels.kind }} objects keeps failing.
          description: Changes to them go unseen, so status may be out of date. The operator's log names the cause.

      - alert: EtcdetcetcReconcilePanicked
        expr: sum by (kind) (increase(etcdetcetc_reconcile_panics_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A reconcile of an {{ $labels.kind }} panicked.
          description: This is a bug. The operator's log names the object, whose status may be out of date.

      - alert: EtcdetcetcConflictsPersist
        expr: max by (kind) (etcdetcetc_conflicting_objects) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Every reconcile of some {{ $labels.kind }} objects ends in a conflict.
          description: The operator's log names them. Look for another controller that edits them or their outputs.

      - alert: EtcdetcetcClusterWentBack
        expr: time() - max by (namespace, name) (etcdetcetc_cluster_rollback_timestamp_seconds) < 3600
        labels: {severity: critical}
        annotations:
          summary: The etcd of EtcdCluster {{ $labels.namespace }}/{{ $labels.name }} went back in time.
          description: It was restored, recovered or restarted empty, so writes may be lost. Read the conditions of the cluster and its tenants.

      - alert: EtcdetcetcClusterNotReady
        expr: max by (namespace, name) (etcdetcetc_cluster_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: EtcdCluster {{ $labels.namespace }}/{{ $labels.name }} is not Ready.
          description: Its Ready condition names the cause and the fix.

      - alert: EtcdetcetcMemberDown
        expr: max by (namespace, name) (etcdetcetc_cluster_members - etcdetcetc_cluster_healthy_members) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: EtcdCluster {{ $labels.namespace }}/{{ $labels.name }} has members that do not answer.
          description: Its status lists them. Another loss may cost the quorum.

      - alert: EtcdetcetcClusterAlarm
        expr: max by (namespace, name, alarm) (etcdetcetc_cluster_alarm) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: EtcdCluster {{ $labels.namespace }}/{{ $labels.name }} has raised {{ $labels.alarm }}.
          description: etcd refuses writes until the cause is fixed and the alarm is disarmed.

      - alert: EtcdetcetcClusterCertificateExpiring
        expr: max by (namespace, name, certificate) (etcdetcetc_cluster_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.certificate }} certificate of EtcdCluster {{ $labels.namespace }}/{{ $labels.name }} ends within 14 days.
          description: Renew it in the Secret that the cluster names.

      - alert: EtcdetcetcTenantNotReady
        expr: max by (namespace, name) (etcdetcetc_tenant_ready) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: EtcdTenant {{ $labels.namespace }}/{{ $labels.name }} is not Ready.
          description: Its Ready condition names the cause and the fix.

      - alert: EtcdetcetcTenantNearQuota
        expr: max by (namespace, name) (etcdetcetc_tenant_usage_bytes / etcdetcetc_tenant_quota_bytes) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: EtcdTenant {{ $labels.namespace }}/{{ $labels.name }} uses {{ $value | humanizePercentage }} of its quota.
          description: Delete keys, or ask the cluster's owner for a larger quota.

      - alert: EtcdetcetcTenantCertificateExpiring
        expr: max by (namespace, name) (etcdetcetc_tenant_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The certificate of EtcdTenant {{ $labels.namespace }}/{{ $labels.name }} ends within 7 days.
          description: It should have been renewed. The cluster's CanIssueCertificates condition says whether it can be.

      - alert: EtcdetcetcClusterHasNoBackup
        expr: max by (namespace, name) (etcdetcetc_cluster_backup_configured) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The managed EtcdCluster {{ $labels.namespace }}/{{ $labels.name }} has no backup.
          description: If its volumes are lost, so is its data. Set spec.backup.

      - alert: EtcdetcetcBackupNotCurrent
        expr: max by (namespace, name) (etcdetcetc_cluster_backed_up) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The backup of EtcdCluster {{ $labels.namespace }}/{{ $labels.name }} has no base, or its log is behind.
          description: New writes cannot be restored. Its BackedUp condition names the cause.

      # The log's age, and not the base's: an idle etcd takes no new base.
      - alert: EtcdetcetcBackupOld
        expr: max by (namespace, name) (etcdetcetc_cluster_backup_age_seconds) > 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The backup of EtcdCluster {{ $labels.namespace }}/{{ $labels.name }} ends {{ $value | humanizeDuration }} ago.
          description: A restore would lose all writes since then. Read its BackedUp condition, and check spec.backup.flushInterval.

      - alert: EtcdetcetcBackupMaintenanceFailing
        expr: max by (namespace, name) (etcdetcetc_cluster_backup_maintenance_failing) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: EtcdCluster {{ $labels.namespace }}/{{ $labels.name }} cannot take, verify or delete bases.
          description: The store grows, and restores get slower. Its BackupFailed Events name the cause.

      - alert: EtcdetcetcBackupDamaged
        expr: max by (namespace, name) (etcdetcetc_cluster_backup_damaged) == 1
        labels: {severity: critical}
        annotations:
          summary: A backup of EtcdCluster {{ $labels.namespace }}/{{ $labels.name }} is damaged.
          description: The times that need it cannot be restored. Run `etcdetcetc backup verify` to list the damage.

      - alert: EtcdetcetcBackupStoreNotReady
        expr: max by (namespace, name) (etcdetcetc_backup_store_ready) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: EtcdBackupStore {{ $labels.namespace }}/{{ $labels.name }} is not Ready.
          description: Its Ready condition names the cause and the fix.

      - alert: EtcdetcetcRestoreStuck
        expr: max by (namespace, name) (etcdetcetc_restore_phase{phase="Restoring"}) == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: EtcdTenantRestore {{ $labels.namespace }}/{{ $labels.name }} has not ended.
          description: Its tenant is read-only until it does. Its Ready condition says what it waits for.

      - alert: EtcdetcetcRestoreFailed
        expr: max by (namespace, name) (etcdetcetc_restore_phase{phase="Failed"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: EtcdTenantRestore {{ $labels.namespace }}/{{ $labels.name }} has failed.
          description: It is not tried again. Fix the cause that its Ready condition names, delete it, and apply it again.

      - alert: EtcdetcetcGatewayNotReady
        expr: max by (namespace, name) (etcdetcetc_gateway_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: EtcdGateway {{ $labels.namespace }}/{{ $labels.name }} is not Ready.
          description: Its tenants may be cut off. Its Ready condition names the cause and the fix.

      - alert: EtcdetcetcGatewayDegraded
        expr: max by (namespace, name) (etcdetcetc_gateway_degraded) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: EtcdGateway {{ $labels.namespace }}/{{ $labels.name }} lacks a replica, or cannot use an etcd.
          description: Its Degraded condition names the cause.

      - alert: EtcdetcetcClusterFillingUp
        expr: max by (namespace, name) (etcdetcetc_cluster_db_size_bytes / etcdetcetc_cluster_quota_bytes) > 0.7
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: EtcdCluster {{ $labels.namespace }}/{{ $labels.name }} has used over 70% of its quota.
          description: At 100% etcd refuses writes. See `kubectl etc top`, and then purge, defragment, move tenants or raise the quota.

      - alert: EtcdetcetcClusterChangeOverdue
        expr: max by (namespace, name) (etcdetcetc_cluster_change_overdue) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A change to the managed EtcdCluster {{ $labels.namespace }}/{{ $labels.name }} is overdue.
          description: Its Progressing condition names the step and the cause.

      - alert: EtcdetcetcMigrationFailed
        expr: max by (name) (etcdetcetc_migration_phase{phase="Failed"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: EtcdTenantMigration {{ $labels.name }} has failed.
          description: The tenant was not moved. Fix the cause that its Ready condition names, and delete it.

      - alert: EtcdetcetcCutoverStuck
        expr: max by (name) (etcdetcetc_migration_phase{phase="CuttingOver"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: EtcdTenantMigration {{ $labels.name }} has not ended its cutover.
          description: Its tenant may be unable to write. Its Ready condition says what it waits for.

      - alert: EtcdetcetcImportFailed
        expr: max by (name) (etcdetcetc_import_phase{phase="Failed"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: EtcdTenantImport {{ $labels.name }} has failed.
          description: Keep its source. Its Ready condition says how to go on.

      - alert: EtcdetcetcImportSourceChanged
        expr: max by (name) (etcdetcetc_import_source_changed) == 1
        labels: {severity: critical}
        annotations:
          summary: A client still writes to the source of EtcdTenantImport {{ $labels.name }}.
          description: The tenant does not have those writes. Its status.lateWrite names the first.

      - alert: EtcdetcetcDrainBlocked
        expr: max by (name) (max_over_time(etcdetcetc_drain_blocked_tenants[5m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: EtcdClusterDrain {{ $labels.name }} cannot move some tenants.
          description: Its status.blockedTenants names each with its reason.
