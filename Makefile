# Short ways into CMake. Each target first installs the Debian packages that it lacks.
#
#   make            build/rorqual and the libraries
#   make run        answers a prompt; ARGS='-m MODEL -p "Why?"' replaces the example
#   make test       the C and Python tests
#   make lint       the formatters' and linters' verdict; `make format` rewrites
#   make install    under PREFIX, and DESTDIR if set
#   make package    a tarball and a .deb, in build/

BUILD ?= build
PREFIX ?= /usr/local
VENV ?= .venv
JOBS ?= $(shell nproc)
ARGS ?= -p "Tell me a story about a whale."
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=

REQUIRE = packaging/require.sh
CONFIGURE = CMAKE_GENERATOR=Ninja cmake -S . -B "$(BUILD)" --log-level=WARNING $(CMAKE_FLAGS)
COMPILE = cmake --build "$(BUILD)" --parallel $(JOBS)
PYTHON_READY = $(VENV)/.requirements
C_FILES = $(shell find include src tests examples -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')

.PHONY: all run test test-neon test-reference lint format install package clean
.NOTPARALLEL:

all:
	@$(REQUIRE) build
	@$(CONFIGURE) -DRORQUAL_TESTS=OFF
	@$(COMPILE)

run: all
	"$(BUILD)/rorqual" run $(ARGS)

test: $(PYTHON_READY)
	@$(REQUIRE) build test
	@$(CONFIGURE) -DRORQUAL_TESTS=ON
	@$(COMPILE)
	ctest --test-dir "$(BUILD)" --parallel $(JOBS) --output-on-failure --no-tests=error
	"$(VENV)/bin/pytest" --rorqual="$(BUILD)/rorqual" $(PYTEST_FLAGS)

# The NEON kernels against their twins, under an emulator.
test-neon:
	@$(REQUIRE) build neon
	@cmake -G Ninja -S tests/cpu/cross -B "$(BUILD)/neon" --log-level=WARNING \
	    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc
	@cmake --build "$(BUILD)/neon" --parallel $(JOBS)
	qemu-aarch64 "$(BUILD)/neon/test_kernels" 'NEON *'

# The PyTorch reference's own tests, apart because PyTorch is a download of gigabytes.
test-reference: all $(PYTHON_READY)
	"$(VENV)/bin/pip" install --quiet -r tools/requirements.txt
	"$(VENV)/bin/pytest" --rorqual="$(BUILD)/rorqual" tests/e2e/test_reference.py $(PYTEST_FLAGS)

lint: $(PYTHON_READY)
	@$(REQUIRE) build test lint
	@$(CONFIGURE) -DRORQUAL_TESTS=ON
	@clang-format --dry-run --Werror $(C_FILES)
	"$(VENV)/bin/ruff" format --check
	"$(VENV)/bin/ruff" check
	"$(VENV)/bin/mypy"
	shellcheck .ci/run $(wildcard packaging/*.sh bench/*.sh)
	@echo clang-tidy
	@printf '%s\n' $(filter %.c,$(C_FILES)) | xargs -n 8 -P $(JOBS) clang-tidy -p "$(BUILD)" --quiet

format: $(PYTHON_READY)
	@$(REQUIRE) lint
	@clang-format -i $(C_FILES)
	"$(VENV)/bin/ruff" format

# Only some shells expand the tilde in PREFIX=~/.local.
install: all
	cmake --install "$(BUILD)" --prefix "$(patsubst ~/%,$(HOME)/%,$(PREFIX))"

package: all
	@$(REQUIRE) package
	cd "$(BUILD)" && cpack

clean:
	rm -rf "$(BUILD)"

$(PYTHON_READY): tests/requirements.txt
	@$(REQUIRE) python
	python3 -m venv "$(VENV)"
	"$(VENV)/bin/pip" install --quiet -r $<
	@touch "$@"
