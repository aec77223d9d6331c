#!/usr/bin/env bash
# Installs the last commit in each way that a user would, in an empty directory, and runs a model there.
#
#   tests/install.sh [wheel] [pip-git] [cargo-install] [dependency]      (all four by default)
#
# Each is a release build. For a quicker look, set PROFILE=dev and CARGO_TARGET_DIR. That folder must hold no
# build of another commit, which `cargo install` would take for its own.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
url=file://$repository
commit=$(git -C "$repository" rev-parse HEAD)
profile=${PROFILE:-release}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export MATURIN_PEP517_ARGS="--profile $profile"
unset PYTHONPATH

check_command() {
    "$1" run model.tir --verify
}

check_package() {
    python3 -m venv venv
    venv/bin/pip install --quiet --no-compile "$1"
    venv/bin/python -c '
import numpy, tensmith
y = tensmith.compile("model.tir").run({"x": numpy.float32([-1, 3])})["y"]
assert y.tolist() == [0, 6], y'
    check_command venv/bin/tensmith
}

wheel() {
    python3 -m pip wheel --quiet --no-deps "$repository"
    check_package ./tensmith-*.whl
}

pip-git() {
    check_package "git+$url@$commit"
}

cargo-install() {
    cargo install --quiet --locked --git "$url" --rev "$commit" --profile "$profile" --root .
    check_command bin/tensmith
}

dependency() {
    cargo init --quiet --vcs none --name user
    cargo add --quiet tensmith --git "$url" --rev "$commit"
    cat > src/main.rs <<'RUST'
use tensmith::{Model, Options, TensorRef};

fn main() -> tensmith::Result<()> {
    let program = tensmith::compile(Model::open("model.tir")?, &Options::new())?;
    let outputs = program.run(&[("x", TensorRef::new(&[2], &[-1f32, 3.0])?)])?;
    assert_eq!(outputs["y"].as_slice::<f32>()?, [0.0, 6.0]);
    Ok(())
}
RUST
    cargo tree --prefix none > crates.txt
    if grep -E '^(clap|libloading|ureq) ' crates.txt; then
        echo "a user of the library builds the command line, CUDA or downloads without asking" >&2
        exit 1
    fi
    cargo run --quiet --profile "$profile"
}

(($#)) || set -- wheel pip-git cargo-install dependency
for route; do
    case $route in
    wheel | pip-git | cargo-install | dependency) ;;
    *) echo "there is no route named \`$route\`: use wheel, pip-git, cargo-install or dependency" >&2 && exit 2 ;;
    esac
    mkdir "$scratch/$route"
    cd "$scratch/$route"
    echo 'fn main(x: f32[n]) { return y = relu(x) * 2.0 }' > model.tir
    "$route"
    echo "ok: $route"
done
