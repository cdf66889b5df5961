name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: rust:1.95-bookworm
      # The test node makes namespaces and cgroups, and needs a /tmp that is not an overlay.
      options: --privileged --init --cgroupns=host --volume /tmp
    steps:
      - uses: actions/checkout@v5
      - run: rustup component add clippy rustfmt
      - uses: Swatinem/rust-cache@v2
      # The tests' S3 server comes only from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          generate-run-shell: false
      - run: .ci/run
        env:
          # With micromamba, xtask would build from Go's sources what it can download here.
          XTASK_SOURCES: conda,debian,pypi,release

  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - run: git config --global --add safe.directory '*'
      - run: apt-get update && apt-get install -y --no-install-recommends buildah
      - run: cargo xtask check-packages

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: docker build --tag etcdetcetc .
      - run: docker run --rm etcdetcetc --version

  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          command: check advisories
