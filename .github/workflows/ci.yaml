name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq kcat
      - run: make lint helm-lint
      - run: make test

  e2e:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: helm/kind-action@v1
        with:
          install_only: true
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq kcat
      - run: make kind-up
      - name: Reach pods and Services from the runner
        run: |
          node=$(docker inspect --format '{{.NetworkSettings.Networks.kind.IPAddress}}' lakestream-control-plane)
          bridge=$(ip -oneline route get "$node" | awk '{print $3}')
          sudo ip route add 10.244.0.0/16 via "$node"
          sudo ip route add 10.96.0.0/16 via "$node"
          sudo resolvectl dns "$bridge" 10.96.0.10
          sudo resolvectl domain "$bridge" cluster.local
      - run: make e2e
        env:
          E2E_KUBE_CONTEXT: kind-lakestream
