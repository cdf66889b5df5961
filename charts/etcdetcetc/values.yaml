image:
  # No image is published. Build one, push it to your registry, and name it here.
  repository: localhost/etcdetcetc
  # The default is the chart's appVersion.
  tag: ""
  # Such as sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One replica leads, and the others stand by.
replicaCount: 2

# The namespaces to serve, those of the EtcdClusters among them. They must exist. Empty means all.
namespaces: []

# How often to check each etcd.
healthInterval: 15s
# How often to look for drift inside etcd, and to measure usage.
resyncInterval: 5m
# How long a certificate keeps working after a rotation.
rotationGrace: 10m
# How long a standby waits for a silent leader.
leaseDuration: 15s
clusterDomain: cluster.local

backup:
  # A volume for file:// stores, such as {persistentVolumeClaim: {claimName: backups}}. It is mounted
  # at /backups. Every replica has to see the same files, so two need a ReadWriteMany claim.
  volume: {}
  # Lets a store with ambientCredentials use the operator's own cloud identity.
  allowAmbientCredentials: false

log:
  # text or json
  format: text
  # A level, or a filter such as info,etcdetcetc=debug.
  level: info

# Probes and metrics. Where pods have only IPv6, use the address "::".
listen:
  address: 0.0.0.0
  port: 8080

crds:
  # Upgrades update them, and uninstalling keeps them. Only one release in a cluster can own them.
  install: true

rbac:
  create: true
  # Lets a namespace's editors manage its EtcdTenants and their restores, and its viewers read them.
  aggregate: true

serviceAccount:
  create: true
  # The default is the release's full name.
  name: ""
  # Such as eks.amazonaws.com/role-arn, for a cloud identity.
  annotations: {}

resources:
  requests:
    cpu: 20m
    memory: 64Mi
  limits:
    # Backups take up to 128Mi, and about 60Mi more for each further cluster that restores or
    # verifies at the same time.
    memory: 512Mi

podDisruptionBudget:
  # Made only for two replicas or more.
  enabled: true

monitoring:
  # These two need the Prometheus Operator's CRDs.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    # The names of alerts to leave out.
    disabled: []
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
    annotations: {}

fullnameOverride: ""
podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
# The default prefers a different node for each replica.
affinity: {}
topologySpreadConstraints: []
extraEnv: []

# Together these pass the `restricted` Pod Security level.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
