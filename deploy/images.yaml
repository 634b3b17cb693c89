# Makes an overlay's `images` change LAKESTREAM_IMAGE too, the default for every cluster's pods.
images:
  - kind: Deployment
    path: spec/template/spec/containers/env/value
