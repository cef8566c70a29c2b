name: Tools
description: Installs the compilers that the checks need, and restores the caches of builds and kernels
inputs:
  key:
    description: What the job builds
    required: true
runs:
  using: composite
  steps:
    - uses: mamba-org/setup-micromamba@v2
    - uses: Swatinem/rust-cache@v2
      with:
        key: ${{ inputs.key }}
    # Compiled kernels are named by their content, so any earlier run's are safe to start from.
    - uses: actions/cache@v4
      with:
        path: ~/.cache/fbgemm-rs-tools/kernels
        key: kernels-${{ inputs.key }}-${{ github.sha }}
        restore-keys: kernels-${{ inputs.key }}-
    - run: .ci/install
      shell: bash
