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
      - name: Route pod and Service addresses to the kind node
        run: kind/route.sh
      - run: make e2e
        env:
          E2E_KUBE_CONTEXT: kind-lakestream
