# Made by `cargo xtask generate`. Do not edit.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: etcdclusters.etcdetcetc.io
spec:
  group: etcdetcetc.io
  names:
    categories:
    - etcdetcetc
    kind: EtcdCluster
    plural: etcdclusters
    shortNames:
    - etcdc
    singular: etcdcluster
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .status.dbSize
      name: Size
      type: string
    - jsonPath: .status.tenants
      name: Tenants
      type: integer
    - jsonPath: .status.leader
      name: Leader
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: An etcd that tenants can share.
        properties:
          spec:
            description: How to reach the etcd, and who may use it.
            properties:
              allowedNamespaces:
                description: >-
                  Namespaces whose tenants may use this etcd, besides its own; "*" means all.
                  Taking one out revokes its tenants' access and keeps their keys.
                items:
                  maxLength: 63
                  pattern: ^(\*|[a-z0-9]([-a-z0-9]*[a-z0-9])?)$
                  type: string
                maxItems: 10000
                type: array
              authSecretRef:
                description: "A Secret with root access to the existing etcd: ca.crt for TLS, and tls.crt with tls.key, username with password, or both pairs."
                nullable: true
                properties:
                  name:
                    description: The Secret's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              endpoints:
                description: >-
                  Client URLs of an existing etcd. Without a scheme, https is meant when the
                  Secret has a ca.crt.
                items:
                  maxLength: 1024
                  minLength: 1
                  type: string
                maxItems: 32
                minItems: 1
                type: array
              maintenance:
                description: Compaction and defragmentation. Omitted, an existing etcd gets neither.
                nullable: true
                properties:
                  compactAfter:
                    description: How much history to keep, such as 1h. 0 turns compaction off.
                    maxLength: 32
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                      rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
                  defragment:
                    description: Whether to give unused space back, one member at a time.
                    nullable: true
                    type: boolean
                type: object
              ownerId:
                description: >-
                  Marks tenants in etcd as belonging to this Kubernetes cluster. The default is
                  the UID of the kube-system namespace.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              tenantCertificates:
                description: Lets the operator issue client certificates to tenants.
                nullable: true
                properties:
                  caSecretRef:
                    description: >-
                      A Secret with the tls.crt and tls.key of a CA that etcd trusts for clients, and
                      not for peers.
                    nullable: true
                    properties:
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - name
                    type: object
                  duration:
                    default: 2160h
                    description: The lifetime of a tenant's certificate. It is renewed after two thirds of this.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                      rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
                type: object
              tenantOverrides:
                description: Prefixes and quotas for single tenants.
                items:
                  properties:
                    name:
                      description: The tenant's name.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                    namespace:
                      description: The tenant's namespace.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    prefix:
                      description: >-
                        The tenant's key prefix, with any keys already under it. A missing trailing
                        slash is added. A live tenant keeps the prefix that it has.
                      maxLength: 512
                      nullable: true
                      type: string
                    quotaBytes:
                      description: The tenant's quota, in place of tenantQuota.bytes.
                      maxLength: 32
                      minimum: 1.0
                      nullable: true
                      pattern: ^[0-9]+([.][0-9]+)?([KMGTPE]i|[kMGTPE]|e[0-9]+)?$
                      x-kubernetes-int-or-string: true
                  required:
                  - name
                  - namespace
                  type: object
                maxItems: 1000
                type: array
                x-kubernetes-list-map-keys:
                - namespace
                - name
                x-kubernetes-list-type: map
              tenantQuota:
                description: A soft limit on each tenant's size. Omitted, there is none.
                nullable: true
                properties:
                  action:
                    default: Warn
                    description: "What happens over the quota: Warn reports it; ReadOnly also stops the tenant's writes, deletes and lease renewals."
                    enum:
                    - Warn
                    - ReadOnly
                    type: string
                  bytes:
                    description: The most bytes of keys and values that a tenant may hold, such as 1Gi.
                    maxLength: 32
                    minimum: 1.0
                    nullable: true
                    pattern: ^[0-9]+([.][0-9]+)?([KMGTPE]i|[kMGTPE]|e[0-9]+)?$
                    x-kubernetes-int-or-string: true
                type: object
            type: object
            x-kubernetes-validations:
            - message: give both endpoints and authSecretRef
              rule: has(self.endpoints) && has(self.authSecretRef)
          status:
            description: What the operator last saw of the etcd.
            nullable: true
            properties:
              alarms:
                default: []
                description: Active alarms, such as NOSPACE.
                items:
                  type: string
                type: array
              clusterId:
                description: "etcd's own cluster ID. It is not unique: two etcds with default settings share one."
                nullable: true
                type: string
              conditions:
                description: Ready, and warnings about health and safety.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              dbSize:
                description: The largest database among the members, rounded.
                nullable: true
                type: string
              fullAtBytes:
                description: "Present while NOSPACE lasts: etcd's quota in bytes, or, where etcd does not tell it, the size at which the alarm was raised."
                format: int64
                nullable: true
                type: integer
              heldSecret:
                description: >-
                  The Secret that carries this cluster's finalizer, because revoking tenants
                  needs it.
                nullable: true
                type: string
              leader:
                description: The name of the leading member.
                nullable: true
                type: string
              members:
                description: The members, as etcd lists them.
                items:
                  properties:
                    endpoint:
                      description: The client URL that it advertises.
                      type: string
                    healthy:
                      description: Whether it answered the last check.
                      type: boolean
                    id:
                      description: The member's ID, in hex.
                      type: string
                    learner:
                      description: Whether it is still catching up, without a vote.
                      type: boolean
                    name:
                      description: The member's name; empty until it has started.
                      type: string
                  required:
                  - endpoint
                  - healthy
                  - id
                  - learner
                  - name
                  type: object
                type: array
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              storeId:
                description: >-
                  A random ID kept in etcd and pinned at first contact, which tells this store
                  from any other.
                nullable: true
                type: string
              tenants:
                default: 0
                description: How many tenants live here.
                format: int64
                type: integer
              version:
                description: The oldest etcd version among the members.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: EtcdCluster
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: etcdtenants.etcdetcetc.io
spec:
  group: etcdetcetc.io
  names:
    categories:
    - etcdetcetc
    kind: EtcdTenant
    plural: etcdtenants
    shortNames:
    - etcdt
    singular: etcdtenant
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.cluster.name
      name: Cluster
      type: string
    - jsonPath: .status.prefix
      name: Prefix
      type: string
    - jsonPath: .status.usage.keys
      name: Keys
      type: integer
    - jsonPath: .status.usage.bytes
      name: Bytes
      type: integer
    - jsonPath: .spec.credentialMode
      name: Mode
      priority: 1
      type: string
    - jsonPath: .status.secretName
      name: Secret
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: One key prefix of a shared etcd, with credentials that reach nothing else.
        properties:
          spec:
            description: Where the tenant lives, and how it logs in.
            properties:
              clusterRef:
                description: The EtcdCluster to live on.
                properties:
                  name:
                    description: The EtcdCluster's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: The EtcdCluster's namespace. The default is the tenant's.
                    maxLength: 63
                    nullable: true
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
              credentialMode:
                default: Password
                description: "How clients log in: with a Password, or with a TLS client certificate. It cannot be changed."
                enum:
                - Password
                - TLS
                type: string
                x-kubernetes-validations:
                - message: "credentialMode is immutable; delete the tenant with deletionPolicy: Retain and create it again"
                  rule: self == oldSelf
              deletionPolicy:
                default: Retain
                description: "What becomes of the keys when the tenant is deleted: Retain or Delete."
                enum:
                - Retain
                - Delete
                type: string
              outputMetadata:
                description: Labels and annotations to copy to the Secret and the ConfigMap.
                nullable: true
                properties:
                  annotations:
                    additionalProperties:
                      maxLength: 4000
                      pattern: ""
                      type: string
                    description: Annotations to add. Keys under etcdetcetc.io/ are the operator's.
                    maxProperties: 50
                    type: object
                    x-kubernetes-validations:
                    - message: keys must be names such as tier or example.com/tier
                      rule: self.all(key, !format.qualifiedName().validate(key).hasValue())
                    - message: keys under etcdetcetc.io/ are the operator's; choose another
                      rule: self.all(key, !key.startsWith('etcdetcetc.io/'))
                  labels:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$
                      type: string
                    description: Labels to add. Keys under etcdetcetc.io/ are the operator's.
                    maxProperties: 50
                    type: object
                    x-kubernetes-validations:
                    - message: keys must be names such as tier or example.com/tier
                      rule: self.all(key, !format.qualifiedName().validate(key).hasValue())
                    - message: keys under etcdetcetc.io/ are the operator's; choose another
                      rule: self.all(key, !key.startsWith('etcdetcetc.io/'))
                type: object
              passwordSecretRef:
                description: A password of your own, followed when it changes. Omitted, one is generated.
                nullable: true
                properties:
                  key:
                    default: password
                    description: The key that holds the password.
                    maxLength: 253
                    pattern: ^[-._a-zA-Z0-9]+$
                    type: string
                  name:
                    description: A Secret in the tenant's namespace.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              secretName:
                description: >-
                  The Secret to write the credentials to. The default is the tenant's name
                  followed by -etcd.
                maxLength: 253
                nullable: true
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
            required:
            - clusterRef
            type: object
            x-kubernetes-validations:
            - message: "passwordSecretRef needs credentialMode: Password; remove one of the two"
              rule: "!has(self.passwordSecretRef) || self.credentialMode == 'Password'"
            - message: >-
                secretName is written by the operator; give passwordSecretRef a Secret of its
                own
              rule: "!has(self.passwordSecretRef) || !has(self.secretName) || self.passwordSecretRef.name != self.secretName"
          status:
            description: Where the tenant lives, and what it has been given.
            nullable: true
            properties:
              certificateExpiry:
                description: When the published certificate expires.
                format: date-time
                nullable: true
                type: string
              cluster:
                description: The EtcdCluster that the tenant lives on now.
                nullable: true
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: The object's namespace.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                - namespace
                type: object
              conditions:
                description: Ready is True while the published credentials work.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              configMapName:
                description: The ConfigMap with the endpoints and the prefix.
                nullable: true
                type: string
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              prefix:
                description: The tenant's key prefix. It never changes.
                nullable: true
                type: string
              role:
                description: The tenant's role in etcd.
                maxLength: 317
                nullable: true
                type: string
              rotation:
                description: The value of the rotate annotation that the published credentials answer.
                nullable: true
                type: string
              secretName:
                description: The Secret with the credentials.
                nullable: true
                type: string
              usage:
                description: What the tenant held when it was last measured.
                nullable: true
                properties:
                  bytes:
                    description: The bytes of all keys and values, without history.
                    format: int64
                    type: integer
                  keys:
                    description: The number of keys.
                    format: int64
                    type: integer
                required:
                - bytes
                - keys
                type: object
              username:
                description: The etcd user that the published credentials log in as.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: EtcdTenant
        type: object
        x-kubernetes-validations:
        - message: >-
            spec.clusterRef can only be changed to match status.cluster; move a tenant with
            an EtcdTenantMigration
          rule: "!has(oldSelf.status) || !has(oldSelf.status.cluster) || self.spec.clusterRef == oldSelf.spec.clusterRef || (self.spec.clusterRef.name == oldSelf.status.cluster.name && (has(self.spec.clusterRef.__namespace__) ? self.spec.clusterRef.__namespace__ == oldSelf.status.cluster.__namespace__ : has(oldSelf.status.role) && oldSelf.status.role.startsWith(oldSelf.status.cluster.__namespace__ + '_')))"
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: etcdtenantmigrations.etcdetcetc.io
spec:
  group: etcdetcetc.io
  names:
    categories:
    - etcdetcetc
    kind: EtcdTenantMigration
    plural: etcdtenantmigrations
    shortNames:
    - etcdtm
    singular: etcdtenantmigration
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.tenantRef.name
      name: Tenant
      type: string
    - jsonPath: .spec.target.name
      name: Target
      type: string
    - jsonPath: .status.keys
      name: Keys
      type: integer
    - jsonPath: .status.totalKeys
      name: Total
      type: integer
    - jsonPath: .status.lagRevisions
      name: Lag
      type: integer
    - jsonPath: .status.pauseMilliseconds
      name: Pause-ms
      priority: 1
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Moves a live tenant to another etcd, and loses nothing.
        properties:
          spec:
            description: Which tenant moves where, and how.
            properties:
              cutover:
                default: Automatic
                description: >-
                  Automatic cuts over once the copy is verified. Manual stays in sync until this
                  is changed to Automatic.
                enum:
                - Automatic
                - Manual
                type: string
              deleteSourceAfter:
                description: >-
                  How long after completion to delete the source's stale keys. Omitted, they are
                  kept.
                maxLength: 32
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                  rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
              maxPause:
                default: 5s
                description: >-
                  The longest that writes may be stopped. Past it they resume on the source, and
                  the cutover is tried again.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                  rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
              reconnectWindow:
                default: 1m
                description: >-
                  How long clients may go on watching the source after the cutover. With
                  Preserve, the target starts ahead by what the source's other users write in this time.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 1h30m or 2160h; the largest unit is h
                  rule: self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')
              revisions:
                default: Preserve
                description: >-
                  Preserve raises the target's revision above the source's, so that watches
                  resume. With Reset every client must restart. It cannot be changed.
                enum:
                - Preserve
                - Reset
                type: string
                x-kubernetes-validations:
                - message: revisions is immutable; create another migration
                  rule: self == oldSelf
              source:
                description: The EtcdCluster that the tenant lives on. It cannot be changed.
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: The object's namespace.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                - namespace
                type: object
                x-kubernetes-validations:
                - message: source is immutable; create another migration
                  rule: self == oldSelf
              target:
                description: The EtcdCluster to move it to. It cannot be changed.
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: The object's namespace.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                - namespace
                type: object
                x-kubernetes-validations:
                - message: target is immutable; create another migration
                  rule: self == oldSelf
              tenantRef:
                description: The EtcdTenant to move. It cannot be changed.
                properties:
                  name:
                    description: The object's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: The object's namespace.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                - namespace
                type: object
                x-kubernetes-validations:
                - message: tenantRef is immutable; create another migration
                  rule: self == oldSelf
            required:
            - source
            - target
            - tenantRef
            type: object
          status:
            description: How far the move has come.
            nullable: true
            properties:
              bytes:
                default: 0
                description: The bytes of the keys and values when they were last copied or verified.
                format: int64
                type: integer
              completionTime:
                description: When the move was completed.
                format: date-time
                nullable: true
                type: string
              conditions:
                description: >-
                  Synced is True once the copy has caught up and is verified, and Ready once the
                  move is complete.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              keys:
                default: 0
                description: The keys that have been copied.
                format: int64
                type: integer
              lagRevisions:
                default: 0
                description: How many of the source's revisions the copy is behind.
                format: int64
                type: integer
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              pauseMilliseconds:
                description: >-
                  From the fence on the source until the target's endpoints were published.
                  Absent if the operator restarted in between.
                format: int64
                nullable: true
                type: integer
              phase:
                default: Pending
                description: >-
                  Pending, Copying, Syncing, CuttingOver, Completed or Failed. While it is
                  Pending, nothing has been changed.
                enum:
                - Pending
                - Copying
                - Syncing
                - CuttingOver
                - Completed
                - Failed
                type: string
              resumeRevision:
                description: The source's revision from which the copy goes on after a restart.
                format: int64
                nullable: true
                type: integer
              sourceKeysDeleted:
                description: True once deleteSourceAfter has been carried out.
                type: boolean
              totalKeys:
                default: 0
                description: The keys that the tenant has.
                format: int64
                type: integer
              unfinished:
                description: >-
                  True while there is something to finish or undo in either etcd. Neither cluster
                  can be deleted until then.
                type: boolean
            type: object
        required:
        - spec
        title: EtcdTenantMigration
        type: object
    served: true
    storage: true
    subresources:
      status: {}
