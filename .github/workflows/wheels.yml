name: Wheels

on:
  push:
    tags: ["v*"]
  schedule:
    - cron: "43 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: manylinux_2_28
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      # It builds in the manylinux container, and fails if the library needs a later glibc. Zig would need no
      # container, but links an unwinder of its own, while torch's exceptions must pass through the library.
      - uses: PyO3/maturin-action@v1
        with:
          manylinux: "2_28"
          args: --release --locked --out dist --target-dir /tmp/target
      - run: pipx run build --wheel --outdir "$RUNNER_TEMP/companion" companion
      - run: pipx run build --wheel --outdir "$RUNNER_TEMP/companion" companion/mslk
      - run: cargo xtask install-test --wheel dist/fbgemm_rs-*-manylinux_2_28_x86_64.whl
      - uses: actions/upload-artifact@v4
        with:
          name: fbgemm-rs
          path: dist
      - uses: actions/upload-artifact@v4
        with:
          name: companion
          path: ${{ runner.temp }}/companion
