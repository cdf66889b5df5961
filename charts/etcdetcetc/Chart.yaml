apiVersion: v2
name: etcdetcetc
description: A Kubernetes operator that makes etcd a shared service
type: application
# Both are the version in Cargo.toml.
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
keywords: [etcd, operator, multi-tenancy]
annotations:
  artifacthub.io/license: Apache-2.0
  artifacthub.io/operator: "true"
