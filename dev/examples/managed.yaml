# The platform team has the operator run an etcd for two namespaces. To back it up, see backup.yaml.
apiVersion: v1
kind: Namespace
metadata:
  name: etcd-system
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
