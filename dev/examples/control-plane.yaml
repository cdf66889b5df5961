# A tenant for a kube-apiserver. Between two clusters of one gateway, it is moved without noticing.
apiVersion: etcdetcetc.io/v1alpha1
kind: EtcdTenant
metadata:
  name: control-plane
  namespace: team-a
spec:
  clusterRef:
    name: hub
    namespace: etcd-system
  credentialMode: TLS
