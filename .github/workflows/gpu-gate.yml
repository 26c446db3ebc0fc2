# Audits a kernel and gates a change on its bits and speed. To use it for your own kernel, set IMPL to
# file.py:function, and install kvbench from its git URL in place of `.`.
name: GPU gate

on: pull_request

permissions:
  contents: read

concurrency:
  group: gpu-gate-${{ github.ref }}
  cancel-in-progress: true

env:
  IMPL: triton

jobs:
  gate:
    # A pull request runs its own code, so those from forks stay off a self-hosted machine.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - name: Install
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install .
          "$RUNNER_TEMP/venv/bin/python" -c 'import torch; assert torch.cuda.is_available(), "this runner has no GPU"'
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Audit
        run: kvbench verify --impl "$IMPL"
      - name: Compare with the base
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
          ACCEPT: ${{ contains(github.event.pull_request.labels.*.name, 'changes-bits') && 'all' || 'none' }}
        run: >-
          kvbench compare --paired "$BASE" . --impl "$IMPL" --op prefill,decode --accept-bits "$ACCEPT"
          --markdown "$GITHUB_STEP_SUMMARY" --junit gate.xml --json gate.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gate
          path: gate.*
