name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  CARGO_INCREMENTAL: 0
  FBGEMM_RS_REQUIRE: sm_80,sm_90a,sm_100,gfx90a,gfx942,pip-nvrtc,neon,aot-cuda,aot-rocm,actionlint,clang-format,interface,emulator

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      crates: ${{ steps.list.outputs.crates }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - id: list
        name: List the crates that the change can affect
        env:
          BASE: ${{ github.event.pull_request.base.sha || github.event.before }}
        run: |
          if git cat-file -e "$BASE^{commit}"; then
            crates=$(cargo xtask test --list --changed "$BASE")
          else
            crates=$(cargo xtask test --list)
          fi
          echo "crates=$crates" >> "$GITHUB_OUTPUT"

  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
        with:
          key: lint
      - run: cargo xtask lint

  module:
    name: ${{ matrix.crate }}
    needs: plan
    if: needs.plan.outputs.crates != '[]'
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        crate: ${{ fromJSON(needs.plan.outputs.crates) }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
        with:
          key: ${{ matrix.crate }}
      - env:
          CRATE: ${{ matrix.crate }}
        run: cargo xtask test --package "$CRATE"

  install:
    needs: plan
    if: needs.plan.outputs.crates != '[]'
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - env:
          BASE: ${{ github.event.pull_request.base.sha || github.event.before }}
        run: |
          git cat-file -e "$BASE^{commit}" || BASE=
          cargo xtask install-test ${BASE:+--changed "$BASE"}

  oldest-rust:
    needs: plan
    if: needs.plan.outputs.crates != '[]'
    runs-on: ubuntu-24.04
    env:
      FBGEMM_RS_AOT_TARGETS: ""
    steps:
      - uses: actions/checkout@v4
      - run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
          rustup toolchain install --profile minimal "$version"
          cargo "+$version" check --locked --workspace --all-features

  # The runner needs Rust, an NVIDIA GPU, compute-sanitizer, and a python3 with torch and pytest. Code from pull
  # requests never runs on it. Set the repository variable GPU_RUNNER to "true" once there is one.
  gpu:
    needs: plan
    if: github.event_name == 'push' && vars.GPU_RUNNER == 'true' && needs.plan.outputs.crates != '[]'
    runs-on: [self-hosted, linux, gpu]
    steps:
      - uses: actions/checkout@v4
      - run: cargo xtask gpu-bundle
      - run: gpu-bundle/run
