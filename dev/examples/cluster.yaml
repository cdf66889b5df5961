# The platform team offers its etcd to two namespaces.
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
  endpoints: ["https://etcd.example.com:2379"]
  # kubectl -n etcd-system create secret generic hub-root \
  #   --from-file=ca.crt --from-literal=username=root --from-file=password
  authSecretRef:
    name: hub-root
  allowedNamespaces: [team-a, team-b]
