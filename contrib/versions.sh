#!/usr/bin/env bash
# versions.sh lowest|conda [ARG…]: runs the demo, or pytest with ARGs, in a temporary copy of this
# checkout, on the lowest versions that pyproject.toml allows or on conda-forge's Python.
set -euo pipefail
kind=$1
shift
work=$(mktemp -d -t sector-versions-XXXXXX)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
mkdir "$work/clone"
contrib/checkout-as-tar | tar -xC "$work/clone"
cd "$work/clone"
environment=$work/environment
pins=$work/pins
oldest_python=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)

case $kind in
lowest)
    python -m venv "$work/uv"
    "$work/uv/bin/pip" install -q uv
    uv=("$work/uv/bin/uv" --quiet)
    # The oldest releases have no wheels for a later Python.
    "${uv[@]}" venv --seed --python "${PYTHON:-$oldest_python}" "$environment"
    "${uv[@]}" pip compile --python "$environment" --resolution lowest-direct --no-header --no-annotate \
        --extra dask --extra fsspec --extra postgres --extra sky pyproject.toml -o "$pins"
    ;;
conda)
    conda=$(type -P micromamba mamba conda | head -n 1) || true
    [[ $conda ]] || { echo "contrib/run conda: install micromamba, mamba or conda first" >&2 && exit 1; }
    "$conda" create -q -y -p "$environment" --override-channels -c conda-forge \
        "python=${CONDA_PYTHON:-$oldest_python}" pip
    cp contrib/requirements.lock "$pins"
    ;;
esac

PATH=$environment/bin:$PATH
python -m pip install -q -c "$pins" -e ".${1:+[dev]}"
python -VV
python -m pip freeze --exclude-editable | xargs
if (($#)); then python -m pytest "$@"; else bash contrib/demo.sh; fi
