# Without the database the bucket cannot be read, so its WAL is archived continuously.
apiVersion: barmancloud.cnpg.io/v1
kind: ObjectStore
metadata:
  name: main-db
  namespace: streaming
spec:
  retentionPolicy: 7d
  configuration:
    destinationPath: s3://example-lake-backups/
    s3Credentials: {inheritFromIAMRole: true}
    wal: {compression: gzip}
    data: {compression: gzip}
---
apiVersion: postgresql.cnpg.io/v1
kind: ScheduledBackup
metadata:
  name: main-db
  namespace: streaming
spec:
  cluster: {name: main-db}
  schedule: "0 0 */6 * * *"  # every six hours; the first field is seconds
  immediate: true  # the archive cannot be restored without a first base backup
  backupOwnerReference: self
  method: plugin
  pluginConfiguration: {name: barman-cloud.cloudnative-pg.io}
