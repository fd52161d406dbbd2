PYTHON ?= python$(shell cat .python-version)
PROFILE ?= quick
BIN := $(CURDIR)/.venv/bin
OPTIONS := $(if $(DATA),--data "$(DATA)") $(ARGS)

.PHONY: reproduce test lint export lab benchmark weights publish .venv

reproduce: .venv  # PROFILE=full, DATA=folder and ARGS="--only NAME" are passed on
	"$(BIN)/layoutrepro" reproduce --profile $(PROFILE) $(OPTIONS)

# The run cache starts empty, and the model hub is off. pytest checks the exports and runs the smoke profile.
test: export HF_HUB_OFFLINE = 1
test: export OMP_NUM_THREADS = 1
test: export LAYOUTREPRO_CACHE = $(CURDIR)/runs/test-cache
test: lint
	rm -rf runs/test-cache
	"$(BIN)/pytest" -q
	"$(BIN)/nbdev_test"

lint: .venv
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

export: .venv  # from nothing, or a deleted notebook would leave its module behind
	"$(BIN)/ruff" format .
	find layoutrepro -name '*.py' -delete
	"$(BIN)/nbdev_export"
	"$(BIN)/layoutrepro" lessons

lab: .venv
	PATH="$(BIN):$$PATH" jupyter lab --ServerApp.root_dir="$(CURDIR)" nbs/index.ipynb $(ARGS)

benchmark: .venv
	"$(BIN)/layoutrepro" reproduce --profile full --only benchmark $(OPTIONS)

weights: .venv  # ARGS="--only router" needs no DATA
	"$(BIN)/layoutrepro" weights $(OPTIONS)

publish: RUN ?= runs/full
publish: .venv
	"$(BIN)/layoutrepro" publish "$(RUN)"

.venv: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
