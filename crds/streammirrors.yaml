# Generated from the models by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: streammirrors.lakestream.io
spec:
  group: lakestream.io
  names:
    kind: StreamMirror
    listKind: StreamMirrorList
    plural: streammirrors
    singular: streammirror
    shortNames:
    - lsm
    categories:
    - lakestream
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Cluster
      type: string
      jsonPath: .spec.clusterRef.name
    - name: Source
      type: string
      jsonPath: .spec.source.bootstrapServers
      priority: 1
    - name: Topics
      type: integer
      jsonPath: .status.topicCounts.total
    - name: Promoted
      type: integer
      jsonPath: .status.topicCounts.promoted
    - name: Lag
      type: integer
      jsonPath: .status.lag
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A copy of another Kafka's topics at the same offsets. Deleting it keeps the data.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What is wanted of a mirror.
            properties:
              clusterRef:
                description: The cluster, which must be in this namespace. Immutable.
                properties:
                  name:
                    description: The LakestreamCluster's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespace:
                    description: 'The LakestreamCluster''s namespace. Default: this resource''s own.'
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
              source:
                description: The Kafka cluster to copy from.
                properties:
                  caSecretRef:
                    description: 'The PEM certificates to trust for it, and no others. Default: the system''s
                      and the cluster''s `trustedCAs`.'
                    properties:
                      name:
                        description: The name of an object in this resource's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      key:
                        description: The key that holds the value.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required: &id002
                    - name
                    - key
                    type: object
                  clientCertificateSecretRef:
                    description: 'For mutual TLS: a Secret with `tls.crt` and `tls.key`, or Strimzi''s
                      `user.crt` and `user.key`.'
                    properties:
                      name:
                        description: The name of an object in this resource's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required: &id001
                    - name
                    type: object
                  bootstrapServers:
                    description: '`host:port`, or several with commas.'
                    maxLength: 4096
                    minLength: 1
                    type: string
                  tls:
                    description: 'Connect with TLS, and verify the brokers'' names. Default: false.'
                    type: boolean
                  sasl:
                    description: 'The login. Absent: none.'
                    properties:
                      mechanism:
                        description: The SASL mechanism.
                        enum:
                        - PLAIN
                        - SCRAM-SHA-256
                        - SCRAM-SHA-512
                        type: string
                      credentialsSecretRef:
                        description: A Secret with the keys `username` and `password`. A StreamUser's
                          fits.
                        properties:
                          name:
                            description: The name of an object in this resource's namespace.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required: *id001
                        type: object
                      username:
                        description: Stands in for the Secret's `username`, which a Strimzi user's Secret
                          lacks.
                        maxLength: 1024
                        minLength: 1
                        type: string
                    required:
                    - mechanism
                    - credentialsSecretRef
                    type: object
                  schemaRegistry:
                    description: Its schemas are copied with their ids, unless this cluster uses an external
                      registry.
                    properties:
                      caSecretRef:
                        description: 'The PEM certificates to trust for it, and no others. Default: the
                          system''s and the cluster''s `trustedCAs`.'
                        properties:
                          name:
                            description: The name of an object in this resource's namespace.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                          key:
                            description: The key that holds the value.
                            maxLength: 253
                            pattern: ^[-._a-zA-Z0-9]+$
                            type: string
                        required: *id002
                        type: object
                      clientCertificateSecretRef:
                        description: 'For mutual TLS: a Secret with `tls.crt` and `tls.key`, or Strimzi''s
                          `user.crt` and `user.key`.'
                        properties:
                          name:
                            description: The name of an object in this resource's namespace.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required: *id001
                        type: object
                      url:
                        description: A Confluent-compatible registry.
                        maxLength: 2048
                        pattern: ^https?://[^\s/@]+(/\S*)?$
                        type: string
                      credentialsSecretRef:
                        description: A Secret with the keys `username` and `password`.
                        properties:
                          name:
                            description: The name of an object in this resource's namespace.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required: *id001
                        type: object
                    required:
                    - url
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .url
                      message: caSecretRef and clientCertificateSecretRef need an https:// url
                      rule: '!has(self.caSecretRef) && !has(self.clientCertificateSecretRef) || self.url.startsWith(''https:'')'
                required:
                - bootstrapServers
                type: object
                x-kubernetes-validations:
                - fieldPath: .tls
                  message: 'caSecretRef and clientCertificateSecretRef need tls: true'
                  rule: '!has(self.caSecretRef) && !has(self.clientCertificateSecretRef) || has(self.tls)
                    && self.tls'
              topics:
                description: 'The topics to copy. Default: all.'
                properties:
                  include:
                    description: 'Patterns in which `*` matches any run of characters. Default: all. An
                      internal topic, such as `_schemas`, counts only for a pattern that starts with `_`.'
                    items:
                      maxLength: 249
                      pattern: ^[a-zA-Z0-9._*-]+$
                      type: string
                    maxItems: 1000
                    type: array
                  exclude:
                    description: These topics are not copied, even if `include` matches them.
                    items:
                      maxLength: 249
                      pattern: ^[a-zA-Z0-9._*-]+$
                      type: string
                    maxItems: 1000
                    type: array
                type: object
              groups:
                description: 'The groups whose offsets to copy. Default: all.'
                properties:
                  include:
                    description: 'Patterns in which `*` matches any run of characters. Default: all. `[]`
                      copies none.'
                    items:
                      maxLength: 1024
                      minLength: 1
                      type: string
                    maxItems: 1000
                    type: array
                  exclude:
                    description: These groups are not copied, even if `include` matches them.
                    items:
                      maxLength: 1024
                      minLength: 1
                      type: string
                    maxItems: 1000
                    type: array
                type: object
              targetNamespace:
                description: 'Owns the topics and groups. Default: this resource''s namespace. Immutable.'
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
              promote:
                description: The topics, or patterns, to cut over. Each takes writes once the source has
                  stopped growing and all is copied, and is never mirrored again.
                items:
                  maxLength: 249
                  pattern: ^[a-zA-Z0-9._*-]+$
                  type: string
                maxItems: 1000
                type: array
              replicas:
                description: 'The pods, which share the partitions; 0 pauses the mirror. Default: 1, which
                  is all that an embedded cluster takes.'
                maximum: 2147483647
                minimum: 0
                type: integer
              pod:
                description: Settings of the pods, on top of the cluster's `compactor.pod` without its
                  `resources` and `topologySpreadConstraints`. Not for an embedded cluster.
                properties:
                  resources:
                    description: 'The container''s requests and limits. Default: modest requests.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  nodeSelector:
                    description: As in a Pod.
                    additionalProperties:
                      type: string
                    type: object
                  tolerations:
                    description: As in a Pod.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  affinity:
                    description: As in a Pod.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  topologySpreadConstraints:
                    description: 'As in a Pod. Default: spread over zones.'
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  priorityClassName:
                    description: As in a Pod.
                    type: string
                  securityContext:
                    description: 'As in a Pod; it replaces the default whole. Default: user, group and
                      fsGroup 65532, with the runtime''s seccomp profile. On OpenShift, give `{}`.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  labels:
                    description: More labels for the pods.
                    additionalProperties:
                      type: string
                    type: object
                  annotations:
                    description: More annotations for the pods.
                    additionalProperties:
                      type: string
                    type: object
                  env:
                    description: More environment variables, as in a container.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  volumes:
                    description: More volumes, as in a Pod.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  volumeMounts:
                    description: More mounts, as in a container.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                type: object
              suspend:
                description: The operator leaves this resource alone; data keeps flowing.
                type: boolean
            required:
            - clusterRef
            - source
            type: object
            x-kubernetes-validations:
            - fieldPath: .clusterRef
              message: clusterRef cannot change; create another resource instead
              rule: self.clusterRef == oldSelf.clusterRef
            - fieldPath: .targetNamespace
              message: targetNamespace cannot change; create another resource instead
              rule: 'has(self.targetNamespace) ? has(oldSelf.targetNamespace) && self.targetNamespace
                == oldSelf.targetNamespace : !has(oldSelf.targetNamespace)'
          status:
            description: What the operator found of a mirror.
            properties:
              observedGeneration:
                description: The generation that the operator last acted on; -1 until it has.
                type: integer
              conditions:
                description: Ready, Reconciling and Stalled, as kstatus defines them.
                items:
                  description: One condition of a resource's status.
                  properties:
                    type:
                      description: Ready, Reconciling or Stalled.
                      type: string
                    status:
                      description: True, False or Unknown.
                      type: string
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    message:
                      description: The cause, and what to do, for people.
                      type: string
                    observedGeneration:
                      description: The generation that this condition describes.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              sourceClusterId:
                description: The Kafka cluster id of the source.
                type: string
              topicCounts:
                description: Counts of all its topics.
                properties:
                  total:
                    description: All that match.
                    type: integer
                  promoting:
                    description: Those whose promotion waits.
                    type: integer
                  promoted:
                    description: Those that take writes.
                    type: integer
                  failing:
                    description: Those in the state Conflict or Failed.
                    type: integer
                type: object
              lag:
                description: Offsets that are yet to be copied, over all topics.
                type: integer
              lagSeconds:
                description: The longest lag of any topic.
                type: integer
              groups:
                description: The groups whose offsets it keeps up to date.
                type: integer
              schemas:
                description: The schema versions that it has copied.
                type: integer
              topics:
                description: 'Up to 100 topics: those with problems, then those that wait for promotion,
                  then those furthest behind. `lakestream status -o json` has all.'
                items:
                  description: How one topic of a mirror is doing. Offsets are summed over its partitions.
                  properties:
                    name:
                      description: The Kafka topic.
                      type: string
                    state:
                      description: Pending, Mirroring, Promoting, Promoted, Conflict or Failed.
                      type: string
                    lag:
                      description: Offsets that the source has and the copy lacks.
                      type: integer
                    lagSeconds:
                      description: How long the copy has lacked the oldest of those.
                      type: integer
                    missed:
                      description: Offsets that the source deleted before they were copied.
                      type: integer
                    grownAfterPromotion:
                      description: Offsets that the source has gained since the promotion. They are not
                        copied.
                      type: integer
                    message:
                      description: What a promotion waits for, or why the topic is not being copied.
                      type: string
                  type: object
                type: array
            type: object
            default:
              observedGeneration: -1
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: a mirror's name has no dots and at most 63 characters, since it labels pods
          rule: self.metadata.name.matches('^[^.]{1,63}$')
