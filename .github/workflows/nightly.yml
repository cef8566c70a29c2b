name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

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
      - id: list
        run: echo "crates=$(cargo xtask test --list)" >> "$GITHUB_OUTPUT"

  full:
    name: ${{ matrix.crate }}
    needs: plan
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        crate: ${{ fromJSON(needs.plan.outputs.crates) }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
        with:
          key: full-${{ matrix.crate }}
      - env:
          CRATE: ${{ matrix.crate }}
        run: cargo xtask test --full --package "$CRATE"

  task:
    name: ${{ matrix.task }}
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        task: [lint, install-test --full, kill-test]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
        with:
          key: ${{ matrix.task }}
      - run: cargo xtask ${{ matrix.task }}
