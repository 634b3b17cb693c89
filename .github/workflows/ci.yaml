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
        with:
          fetch-depth: 0  # The upgrade test installs the first release from the history.
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq kcat prometheus
      - run: .ci/bare-machine make .venv/.dev
      - run: make lint helm-lint
      - run: .ci/readme
      - run: make package-check chaos

  ecosystem:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: actions/setup-java@v4
        with:
          distribution: temurin
          java-version: "17"
      - uses: actions/setup-go@v5
        with:
          go-version: stable
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq maven pgbouncer
      - run: make test-ecosystem ARGS='-m "not long"'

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
      - name: The quickstart, as a newcomer runs it
        run: |
          make kind-up
          echo '{"id": 1}' | kcat -b localhost:9094 -P -t orders
          kcat -b localhost:9094 -C -t orders -e | grep '"id": 1'
          curl --fail localhost:8080/iceberg/v1/config
          make kind-down
      - name: A cluster with no published ports
        run: |
          kind create cluster --name lakestream
          kind load docker-image --name lakestream lakestream:dev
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
