apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
name: lakestream
nodes:
  - role: control-plane
    extraPortMappings: # the node ports of host-ports.yaml
      - {containerPort: 30094, hostPort: 9094, listenAddress: 127.0.0.1}
      - {containerPort: 30080, hostPort: 8080, listenAddress: 127.0.0.1}
      - {containerPort: 30333, hostPort: 8333, listenAddress: 127.0.0.1}
