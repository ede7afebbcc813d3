name: ABI guard

on:
  push:
    branches: [main]
    paths: [.cuda-version, abi-tests/abi.lock]
  pull_request:
    paths: [.cuda-version, abi-tests/abi.lock]
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  guard:
    runs-on: ubuntu-latest
    env:
      # The pinned release when it changes, and every week the newest.
      RELEASE: ${{ (github.event_name == 'schedule' || github.event_name == 'workflow_dispatch') && '--cuda=latest' || '' }}
    steps:
      - uses: actions/checkout@v4
      - name: List the changes since the reviewed ABI
        # Status 1 is a breaking change. The next step fails if the library relies on what broke.
        run: scripts/with-cuda ${RELEASE:+"$RELEASE"} --headers cargo run -p cuda-abi -- diff abi-tests/abi.lock || test $? = 1
      - name: Run the guard
        run: scripts/with-cuda ${RELEASE:+"$RELEASE"} --headers cargo test -p abi-tests
