"""The schema registry, and values in JSON, Avro and Protobuf as Arrow rows."""
