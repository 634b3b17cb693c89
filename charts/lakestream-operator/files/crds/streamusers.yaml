# Generated from the models by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: streamusers.lakestream.io
spec:
  group: lakestream.io
  names:
    kind: StreamUser
    listKind: StreamUserList
    plural: streamusers
    singular: streamuser
    shortNames:
    - lsu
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
    - name: Username
      type: string
      jsonPath: .status.username
    - name: Secret
      type: string
      jsonPath: .status.secretName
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
        description: A login for Kafka, the schema registry and Iceberg REST. Deleting it revokes it.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What is wanted of a user.
            properties:
              clusterRef:
                description: The cluster. Immutable.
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
              username:
                description: 'The name to log in with, unique in the cluster. Whoever has a name keeps
                  it, except that `<namespace>.<name>` belongs to that namespace. Default: `<namespace>.<name>`.'
                maxLength: 253
                pattern: ^[a-zA-Z0-9_][a-zA-Z0-9._@+-]*$
                type: string
              passwordSecretRef:
                description: 'The Secret key that holds the password. Absent: one is generated.'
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
                required:
                - name
                - key
                type: object
              access:
                description: What the user may do, within its own namespace and the streams granted to
                  it.
                items:
                  description: The operations that a user may do on some topics, groups or transactional
                    ids.
                  properties:
                    topic:
                      description: A topic, with its subjects and its table; a final `*` matches any ending.
                      maxLength: 250
                      minLength: 1
                      pattern: ^[a-zA-Z0-9._-]*\*?$
                      type: string
                    group:
                      description: A consumer group; a final `*` matches any ending.
                      maxLength: 255
                      minLength: 1
                      pattern: ^[^*]*\*?$
                      type: string
                    transactionalId:
                      description: A producer's `transactional.id`, which needs `Write`; a final `*` matches
                        any ending.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[^*]*\*?$
                      type: string
                    operations:
                      description: What the user may do with it.
                      items:
                        enum:
                        - Read
                        - Write
                        - Create
                        - Delete
                        - Describe
                        - Alter
                        type: string
                      maxItems: 6
                      minItems: 1
                      type: array
                  required:
                  - operations
                  type: object
                  x-kubernetes-validations:
                  - message: give exactly one of topic, group and transactionalId
                    rule: '(has(self.topic) ? 1 : 0) + (has(self.group) ? 1 : 0) + (has(self.transactionalId)
                      ? 1 : 0) == 1'
                maxItems: 1024
                type: array
              suspend:
                description: The operator leaves this resource alone; data keeps flowing.
                type: boolean
            required:
            - clusterRef
            type: object
            x-kubernetes-validations:
            - fieldPath: .clusterRef
              message: clusterRef cannot change; create another resource instead
              rule: self.clusterRef == oldSelf.clusterRef
          status:
            description: What the operator found of a user.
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
              username:
                description: The SCRAM user name.
                type: string
              secretName:
                description: 'The Secret for applications: `username`, `password`, `bootstrap.servers`,
                  `sasl.jaas.config` and `ca.crt`.'
                type: string
            type: object
            default:
              observedGeneration: -1
        required:
        - spec
        type: object
