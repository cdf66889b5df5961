# The cluster of managed.yaml, backed up continuously to a bucket. Create the two Secrets first:
#
#   kubectl -n etcd-system create secret generic s3 \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   age-keygen -o identity
#   kubectl -n etcd-system create secret generic backup-key --from-file=identity
#
# Keep a copy of `identity` outside Kubernetes. Without it, the backups cannot be read.
apiVersion: etcdetcetc.io/v1alpha1
kind: EtcdBackupStore
metadata:
  name: vault
  namespace: etcd-system
spec:
  url: s3://backups/etcd
  # Leave this out for AWS.
  endpoint: https://s3.example.com
  credentialsSecretRef: {name: s3}
  encryptionSecretRef: {name: backup-key}
---
apiVersion: etcdetcetc.io/v1alpha1
kind: EtcdCluster
metadata:
  name: hub
  namespace: etcd-system
spec:
  managed:
    version: 3.6.18
  allowedNamespaces: [team-a, team-b]
  backup:
    storeRef: {name: vault}
    retention: 168h
