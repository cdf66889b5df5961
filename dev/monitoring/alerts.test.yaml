# For `promtool test rules`. Each alert fires for a sick object, after its wait, and spares a sound one.
rule_files: [../../charts/etcdetcetc/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'etcdetcetc_leader{pod="a"}', values: 1x10 0x10}
      - {series: 'etcdetcetc_leader{pod="b"}', values: 0x21}
    alert_rule_test:
      - {alertname: EtcdetcetcNoLeader, eval_time: 14m}
      - alertname: EtcdetcetcNoLeader
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No replica of etcdetcetc leads.
              description: Clients go on working, but nothing is renewed, repaired or reported. Read the operator's log.

  - interval: 1m
    input_series:
      - {series: 'etcdetcetc_reconciles_total{kind="EtcdTenant",outcome="transient"}', values: 0+1x40}
      - {series: 'etcdetcetc_reconciles_total{kind="EtcdCluster",outcome="transient"}', values: 0 3x40}
      - {series: 'etcdetcetc_reconciles_total{kind="EtcdCluster",outcome="done"}', values: 0+4x40}
    alert_rule_test:
      - {alertname: EtcdetcetcReconcilesFailing, eval_time: 10m}
      - alertname: EtcdetcetcReconcilesFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, kind: EtcdTenant}
            exp_annotations:
              summary: Work on EtcdTenant objects keeps failing.
              description: The conditions of the objects and the operator's log name the cause.

  - interval: 1m
    input_series:
      # The lead passes to another pod after three minutes, and the wait does not start again.
      - {series: 'etcdetcetc_cluster_ready{namespace="db",name="hub",pod="a"}', values: 0 0 0 stale}
      - {series: 'etcdetcetc_cluster_ready{namespace="db",name="hub",pod="b"}', values: _ _ _ 0x20}
      - {series: 'etcdetcetc_cluster_ready{namespace="db",name="spare"}', values: 1x20}
      - {series: 'etcdetcetc_cluster_members{namespace="db",name="hub"}', values: 3x20}
      - {series: 'etcdetcetc_cluster_healthy_members{namespace="db",name="hub"}', values: 2x20}
      - {series: 'etcdetcetc_cluster_members{namespace="db",name="spare"}', values: 3x20}
      - {series: 'etcdetcetc_cluster_healthy_members{namespace="db",name="spare"}', values: 2x4 3x15}
      - {series: 'etcdetcetc_cluster_alarm{namespace="db",name="hub",alarm="NOSPACE"}', values: 1x20}
      - {series: 'etcdetcetc_cluster_alarm{namespace="db",name="hub",alarm="CORRUPT"}', values: 0x20}
      - series: 'etcdetcetc_cluster_certificate_expiry_timestamp_seconds{namespace="db",name="hub",certificate="admin"}'
        values: 1123200x20 # 13 days
      - series: 'etcdetcetc_cluster_certificate_expiry_timestamp_seconds{namespace="db",name="hub",certificate="server_ca"}'
        values: 1296000x20 # 15 days
    alert_rule_test:
      - {alertname: EtcdetcetcClusterNotReady, eval_time: 4m}
      - alertname: EtcdetcetcClusterNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: db, name: hub}
            exp_annotations:
              summary: EtcdCluster db/hub is not Ready.
              description: Its Ready condition names the cause and the fix.
      - {alertname: EtcdetcetcMemberDown, eval_time: 4m}
      - alertname: EtcdetcetcMemberDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: db, name: hub}
            exp_annotations:
              summary: EtcdCluster db/hub has members that do not answer.
              description: Its status lists them. Another loss may cost the quorum.
      - alertname: EtcdetcetcClusterAlarm
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: db, name: hub, alarm: NOSPACE}
            exp_annotations:
              summary: EtcdCluster db/hub has raised NOSPACE.
              description: etcd refuses writes until the cause is fixed and the alarm is disarmed.
      - alertname: EtcdetcetcClusterCertificateExpiring
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: db, name: hub, certificate: admin}
            exp_annotations:
              summary: The admin certificate of EtcdCluster db/hub ends within 14 days.
              description: Renew it in the Secret that the cluster names.

  - interval: 1m
    input_series:
      - {series: 'etcdetcetc_tenant_ready{namespace="a",name="app"}', values: 0x20}
      - {series: 'etcdetcetc_tenant_ready{namespace="b",name="app"}', values: 1x20}
      - {series: 'etcdetcetc_tenant_usage_bytes{namespace="a",name="app"}', values: 95x20}
      - {series: 'etcdetcetc_tenant_quota_bytes{namespace="a",name="app"}', values: 100x20}
      - {series: 'etcdetcetc_tenant_usage_bytes{namespace="b",name="app"}', values: 85x20}
      - {series: 'etcdetcetc_tenant_quota_bytes{namespace="b",name="app"}', values: 100x20}
      - {series: 'etcdetcetc_tenant_usage_bytes{namespace="c",name="unlimited"}', values: 5000x20}
      - series: 'etcdetcetc_tenant_certificate_expiry_timestamp_seconds{namespace="a",name="app"}'
        values: 518400x20 # 6 days
      - series: 'etcdetcetc_tenant_certificate_expiry_timestamp_seconds{namespace="b",name="app"}'
        values: 691200x20 # 8 days
    alert_rule_test:
      - {alertname: EtcdetcetcTenantNotReady, eval_time: 14m}
      - alertname: EtcdetcetcTenantNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, name: app}
            exp_annotations:
              summary: EtcdTenant a/app is not Ready.
              description: Its Ready condition names the cause and the fix.
      - alertname: EtcdetcetcTenantNearQuota
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, name: app}
            exp_annotations:
              summary: EtcdTenant a/app uses 95% of its quota.
              description: Delete keys, or ask the cluster's owner for a larger quota.
      - alertname: EtcdetcetcTenantCertificateExpiring
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, name: app}
            exp_annotations:
              summary: The certificate of EtcdTenant a/app ends within 7 days.
              description: It should have been renewed. The cluster's CanIssueCertificates condition says whether it can be.

  - interval: 1m
    input_series:
      - {series: 'etcdetcetc_watch_errors_total{kind="Secret"}', values: 0+12x30}
      - {series: 'etcdetcetc_watch_errors_total{kind="Pod"}', values: 0+12x3 36x26}
      - {series: 'etcdetcetc_reconcile_panics_total{kind="EtcdTenant"}', values: 0x4 1x25}
      - {series: 'etcdetcetc_reconcile_panics_total{kind="EtcdCluster"}', values: 0x30}
      - {series: 'etcdetcetc_conflicting_objects{kind="EtcdTenant"}', values: 2x30}
      - {series: 'etcdetcetc_conflicting_objects{kind="EtcdCluster"}', values: 1x5 0x24}
      - {series: 'etcdetcetc_cluster_rollback_timestamp_seconds{namespace="db",name="hub"}', values: _x10 600x70}
    alert_rule_test:
      - {alertname: EtcdetcetcWatchFailing, eval_time: 14m}
      - alertname: EtcdetcetcWatchFailing
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, kind: Secret}
            exp_annotations:
              summary: The watch of Secret objects keeps failing.
              description: Changes to them go unseen, so status may be out of date. The operator's log names the cause.
      - alertname: EtcdetcetcReconcilePanicked
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, kind: EtcdTenant}
            exp_annotations:
              summary: A reconcile of an EtcdTenant panicked.
              description: This is a bug. The operator's log names the object, whose status may be out of date.
      - {alertname: EtcdetcetcReconcilePanicked, eval_time: 25m}
      - {alertname: EtcdetcetcConflictsPersist, eval_time: 14m}
      - alertname: EtcdetcetcConflictsPersist
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, kind: EtcdTenant}
            exp_annotations:
              summary: Every reconcile of some EtcdTenant objects ends in a conflict.
              description: The operator's log names them. Look for another controller that edits them or their outputs.
      - {alertname: EtcdetcetcClusterWentBack, eval_time: 9m}
      - alertname: EtcdetcetcClusterWentBack
        eval_time: 69m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: db, name: hub}
            exp_annotations:
              summary: The etcd of EtcdCluster db/hub went back in time.
              description: It was restored, recovered or restarted empty, so writes may be lost. Read the conditions of the cluster and its tenants.
      - {alertname: EtcdetcetcClusterWentBack, eval_time: 71m}

  - interval: 1m
    input_series:
      - {series: 'etcdetcetc_cluster_backup_configured{namespace="db",name="bare"}', values: 0x80}
      - {series: 'etcdetcetc_cluster_backup_configured{namespace="db",name="hub"}', values: 1x80}
      - {series: 'etcdetcetc_cluster_backed_up{namespace="db",name="hub"}', values: 0x80}
      - {series: 'etcdetcetc_cluster_backup_age_seconds{namespace="db",name="hub"}', values: 0+60x80}
      - {series: 'etcdetcetc_cluster_backup_maintenance_failing{namespace="db",name="hub"}', values: 1x80}
      - {series: 'etcdetcetc_cluster_backup_damaged{namespace="db",name="hub"}', values: 0x9 1x70}
      # An idle etcd with an old base, whose store was down for a few minutes.
      - {series: 'etcdetcetc_cluster_backup_base_timestamp_seconds{namespace="db",name="idle"}', values: -2592000x80}
      - {series: 'etcdetcetc_cluster_backed_up{namespace="db",name="idle"}', values: 0x5 1x74}
      - {series: 'etcdetcetc_cluster_backup_age_seconds{namespace="db",name="idle"}', values: 0+60x5 1x74}
      - {series: 'etcdetcetc_cluster_backup_maintenance_failing{namespace="db",name="idle"}', values: 1x5 0x74}
      - {series: 'etcdetcetc_cluster_backup_damaged{namespace="db",name="idle"}', values: 0x80}
      - {series: 'etcdetcetc_backup_store_ready{namespace="db",name="vault"}', values: 0x80}
      - {series: 'etcdetcetc_backup_store_ready{namespace="db",name="spare"}', values: 0x5 1x74}
      - {series: 'etcdetcetc_restore_phase{namespace="a",name="undo",phase="Restoring"}', values: 1x80}
      - {series: 'etcdetcetc_restore_phase{namespace="a",name="typo",phase="Failed"}', values: 1x80}
      - {series: 'etcdetcetc_restore_phase{namespace="a",name="quick",phase="Restoring"}', values: 1 1 stale}
      - {series: 'etcdetcetc_restore_phase{namespace="a",name="quick",phase="Completed"}', values: _ _ 1x78}
    alert_rule_test:
      - {alertname: EtcdetcetcClusterHasNoBackup, eval_time: 59m}
      - alertname: EtcdetcetcClusterHasNoBackup
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: db, name: bare}
            exp_annotations:
              summary: The managed EtcdCluster db/bare has no backup.
              description: If its volumes are lost, so is its data. Set spec.backup.
      - {alertname: EtcdetcetcBackupNotCurrent, eval_time: 14m}
      - alertname: EtcdetcetcBackupNotCurrent
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: db, name: hub}
            exp_annotations:
              summary: The backup of EtcdCluster db/hub has no base, or its log is behind.
              description: New writes cannot be restored. Its BackedUp condition names the cause.
      - {alertname: EtcdetcetcBackupOld, eval_time: 65m}
      - alertname: EtcdetcetcBackupOld
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: db, name: hub}
            exp_annotations:
              summary: The backup of EtcdCluster db/hub ends 1h 10m 0s ago.
              description: A restore would lose all writes since then. Read its BackedUp condition, and check spec.backup.flushInterval.
      - {alertname: EtcdetcetcBackupMaintenanceFailing, eval_time: 59m}
      - alertname: EtcdetcetcBackupMaintenanceFailing
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: db, name: hub}
            exp_annotations:
              summary: EtcdCluster db/hub cannot take, verify or delete bases.
              description: The store grows, and restores get slower. Its BackupFailed Events name the cause.
      - {alertname: EtcdetcetcBackupDamaged, eval_time: 9m}
      - alertname: EtcdetcetcBackupDamaged
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: db, name: hub}
            exp_annotations:
              summary: A backup of EtcdCluster db/hub is damaged.
              description: The times that need it cannot be restored. Run `etcdetcetc backup verify` to list the damage.
      - {alertname: EtcdetcetcBackupStoreNotReady, eval_time: 14m}
      - alertname: EtcdetcetcBackupStoreNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: db, name: vault}
            exp_annotations:
              summary: EtcdBackupStore db/vault is not Ready.
              description: Its Ready condition names the cause and the fix.
      - {alertname: EtcdetcetcRestoreStuck, eval_time: 14m}
      - alertname: EtcdetcetcRestoreStuck
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, name: undo}
            exp_annotations:
              summary: EtcdTenantRestore a/undo has not ended.
              description: Its tenant is read-only until it does. Its Ready condition says what it waits for.
      - {alertname: EtcdetcetcRestoreFailed, eval_time: 4m}
      - alertname: EtcdetcetcRestoreFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, name: typo}
            exp_annotations:
              summary: EtcdTenantRestore a/typo has failed.
              description: It is not tried again. Fix the cause that its Ready condition names, delete it, and apply it again.

  - name: gateways
    interval: 1m
    input_series:
      - series: etcdetcetc_gateway_ready{namespace="db", name="main"}
        values: 0x20
      - series: etcdetcetc_gateway_degraded{namespace="db", name="main"}
        values: 1x20
    alert_rule_test:
      - {alertname: EtcdetcetcGatewayNotReady, eval_time: 1m}
      - alertname: EtcdetcetcGatewayNotReady
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: db, name: main}
            exp_annotations:
              summary: EtcdGateway db/main is not Ready.
              description: Its tenants may be cut off. Its Ready condition names the cause and the fix.
      - {alertname: EtcdetcetcGatewayDegraded, eval_time: 14m}
      - alertname: EtcdetcetcGatewayDegraded
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: db, name: main}
            exp_annotations:
              summary: EtcdGateway db/main lacks a replica, or cannot use an etcd.
              description: Its Degraded condition names the cause.

  - name: the fleet
    interval: 1m
    input_series:
      - series: etcdetcetc_cluster_db_size_bytes{namespace="db", name="hub"}
        values: 75x90
      - series: etcdetcetc_cluster_quota_bytes{namespace="db", name="hub"}
        values: 100x90
      - series: etcdetcetc_cluster_change_overdue{namespace="db", name="hub"}
        values: 1x90
      - series: etcdetcetc_migration_phase{name="hub", phase="Failed"}
        values: 1x90
      - series: etcdetcetc_migration_phase{name="hub", phase="CuttingOver"}
        values: 1x90
      - series: etcdetcetc_import_phase{name="hub", phase="Failed"}
        values: 1x90
      - series: etcdetcetc_import_source_changed{name="hub"}
        values: 0 0 1x88
      - series: etcdetcetc_drain_blocked_tenants{name="hub"}
        values: 2x90
    alert_rule_test:
      - {alertname: EtcdetcetcClusterFillingUp, eval_time: 14m}
      - alertname: EtcdetcetcClusterFillingUp
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: db, name: hub}
            exp_annotations:
              summary: EtcdCluster db/hub has used over 70% of its quota.
              description: At 100% etcd refuses writes. See `kubectl etc top`, and then purge, defragment, move tenants or raise the quota.
      - {alertname: EtcdetcetcClusterChangeOverdue, eval_time: 4m}
      - alertname: EtcdetcetcClusterChangeOverdue
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: db, name: hub}
            exp_annotations:
              summary: A change to the managed EtcdCluster db/hub is overdue.
              description: Its Progressing condition names the step and the cause.
      - {alertname: EtcdetcetcMigrationFailed, eval_time: 4m}
      - alertname: EtcdetcetcMigrationFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, name: hub}
            exp_annotations:
              summary: EtcdTenantMigration hub has failed.
              description: The tenant was not moved. Fix the cause that its Ready condition names, and delete it.
      - {alertname: EtcdetcetcCutoverStuck, eval_time: 1m}
      - alertname: EtcdetcetcCutoverStuck
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, name: hub}
            exp_annotations:
              summary: EtcdTenantMigration hub has not ended its cutover.
              description: Its tenant may be unable to write. Its Ready condition says what it waits for.
      - {alertname: EtcdetcetcImportFailed, eval_time: 4m}
      - alertname: EtcdetcetcImportFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, name: hub}
            exp_annotations:
              summary: EtcdTenantImport hub has failed.
              description: Keep its source. Its Ready condition says how to go on.
      - {alertname: EtcdetcetcImportSourceChanged, eval_time: 0m}
      - alertname: EtcdetcetcImportSourceChanged
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, name: hub}
            exp_annotations:
              summary: A client still writes to the source of EtcdTenantImport hub.
              description: The tenant does not have those writes. Its status.lateWrite names the first.
      - {alertname: EtcdetcetcDrainBlocked, eval_time: 29m}
      - alertname: EtcdetcetcDrainBlocked
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, name: hub}
            exp_annotations:
              summary: EtcdClusterDrain hub cannot move some tenants.
              description: Its status.blockedTenants names each with its reason.
