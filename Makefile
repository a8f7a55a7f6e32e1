# Short ways into CMake. Each target first installs the Debian packages that it lacks.
#
#   make            build/rorqual and the libraries
#   make run        answers a prompt; ARGS='-m MODEL -p "Why?"' replaces the example
#   make test       the C and Python tests
#   make lint       the formatters' and linters' verdict; `make format` rewrites
#   make install    under PREFIX, and DESTDIR if set
#   make package    a tarball and a .deb for every supported GPU, in build/

BUILD ?= build
PREFIX ?= /usr/local
VENV ?= .venv
JOBS ?= $(shell nproc 2>/dev/null || sysctl -n hw.ncpu)
ARGS ?= -p "Tell me a story about a whale."
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=

REQUIRE = packaging/require.sh
CONFIGURE = CMAKE_GENERATOR=Ninja cmake -S . -B "$(BUILD)" --log-level=WARNING \
    -UCMAKE_CUDA_ARCHITECTURES $(CMAKE_FLAGS)
COMPILE = cmake --build "$(BUILD)" --parallel $(JOBS)
PYTHON_READY = $(VENV)/.requirements
ARM64 = $(BUILD)/arm64
SYSROOT = $(ARM64)/sysroot
SSHD = $(BUILD)/sshd/.unpacked
MACOS = $(BUILD)/macos
VULKAN_TOOLS = $(abspath $(BUILD))/vulkan-sdk
SHADERS = $(shell find src -name '*.comp' -o -name '*.glsl')
C_FILES = $(shell find include src tests examples -name '*.[ch]' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: all run test test-arm64 test-macos test-page test-ranks test-reference test-vulkan
.PHONY: lint format install package clean
.NOTPARALLEL:

# With no card the build is for all of them, at minutes each. Tests then run none, so one will do.
test test-page test-ranks test-reference test-vulkan lint: export CUDAARCHS ?= \
    $(shell nvidia-smi -L >/dev/null 2>&1 || echo 90a-real)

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
	"$(VENV)/bin/pytest" --rorqual="$(BUILD)/rorqual" --numprocesses=$(JOBS) --maxprocesses=8 \
	    --dist=loadfile $(PYTEST_FLAGS)

# The whole program, built for Arm. An emulator is hundreds of times slower, so it runs only the
# kernels' checks, the shorter goldens and one answer.
test-arm64: $(SYSROOT)/.unpacked
	@$(REQUIRE) build arm64
	@cmake -G Ninja -S . -B "$(ARM64)" --log-level=WARNING --no-warn-unused-cli \
	    --toolchain cmake/arm64.cmake -DCMAKE_SYSROOT="$(abspath $(SYSROOT))" \
	    -DRORQUAL_CUDA=OFF -DRORQUAL_VULKAN=OFF $(CMAKE_FLAGS)
	@cmake --build "$(ARM64)" --parallel $(JOBS) --target rorqual test_kernels test_short_goldens
	ctest --test-dir "$(ARM64)" --parallel $(JOBS) --output-on-failure --no-tests=error \
	    -R '^test_(kernels|short_goldens)$$'
	qemu-aarch64 -L "$(SYSROOT)" "$(ARM64)/rorqual" run -p "What is 47 + 38?" --temp 0 --no-think \
	    | grep -F "47 + 38 = 85."

$(SYSROOT)/.unpacked: packaging/arm64-sysroot.sh packaging/require.sh
	packaging/arm64-sysroot.sh "$(SYSROOT)"
	@touch "$@"

# The program and the libraries, compiled and linked for Apple silicon. Nothing runs, so nothing is
# optimised.
test-macos: $(PYTHON_READY)
	@$(REQUIRE) build
	"$(VENV)/bin/pip" install --quiet ziglang==0.17.1
	@packaging/macos-sysroot.sh "$(MACOS)/sysroot" "$(VENV)/bin/python"
	@cmake -G Ninja -S . -B "$(MACOS)" --log-level=WARNING --no-warn-unused-cli \
	    --toolchain cmake/macos.cmake -DSTUBS="$(abspath $(MACOS))/sysroot" \
	    -DCMAKE_BUILD_TYPE=None -DRORQUAL_CUDA=OFF -DRORQUAL_GLOO=OFF -DRORQUAL_TESTS=OFF \
	    $(CMAKE_FLAGS)
	@cmake --build "$(MACOS)" --parallel $(JOBS)

# The Vulkan back end on a software driver. Debian 12's driver and glslc have no cooperative
# matrices, so it takes conda-forge's.
test-vulkan: export VULKAN_SDK = $(VULKAN_TOOLS)
test-vulkan: $(PYTHON_READY) $(VULKAN_TOOLS)
	@$(REQUIRE) build test
	@$(CONFIGURE) -DRORQUAL_TESTS=ON
	@$(COMPILE) --target rorqual pretending_loader test_operations test_short_goldens \
	    test_v41_goldens
	"$(VENV)/bin/pytest" --rorqual="$(BUILD)/rorqual" --numprocesses=$(JOBS) --maxprocesses=8 \
	    --dist=worksteal tests/e2e/vulkan $(PYTEST_FLAGS)

$(VULKAN_TOOLS):
	micromamba create --quiet --yes --prefix "$@" --channel conda-forge mesa-lavapipe=26.2 \
	    shaderc libvulkan-headers libvulkan-loader vulkan-validation-layers

# The page in a headless browser, apart because Chromium is slow to install.
test-page: $(PYTHON_READY)
	@$(REQUIRE) build page
	@$(CONFIGURE)
	@$(COMPILE) --target rorqual
	"$(VENV)/bin/pip" install --quiet -r tests/e2e/page/requirements.txt
	"$(VENV)/bin/pytest" --rorqual="$(BUILD)/rorqual" tests/e2e/page $(PYTEST_FLAGS)

# Up to eight ranks against the goldens, and two hosts in network namespaces through a real sshd.
test-ranks: $(PYTHON_READY) $(SSHD)
	@$(REQUIRE) build test ranks
	@$(CONFIGURE) -DRORQUAL_TESTS=ON
	@$(COMPILE) --target test_ranks
	"$(BUILD)/tests/test_ranks" --slow
	"$(VENV)/bin/pytest" --rorqual="$(BUILD)/rorqual" tests/e2e/ssh $(PYTEST_FLAGS)

$(SSHD): packaging/unpack-sshd.sh
	packaging/unpack-sshd.sh "$(BUILD)/sshd"
	@touch "$@"

# The PyTorch reference's own tests, apart because PyTorch is a download of gigabytes.
test-reference: all $(PYTHON_READY)
	"$(VENV)/bin/pip" install --quiet -r tools/requirements.txt
	"$(VENV)/bin/pytest" --rorqual="$(BUILD)/rorqual" tests/e2e/test_reference.py $(PYTEST_FLAGS)

lint: $(PYTHON_READY)
	@$(REQUIRE) build test lint
	@$(CONFIGURE) -DRORQUAL_TESTS=ON
	@clang-format --dry-run --Werror $(C_FILES) $(SHADERS)
	"$(VENV)/bin/ruff" format --check
	"$(VENV)/bin/ruff" check
	"$(VENV)/bin/mypy"
	shellcheck .ci/run $(wildcard packaging/*.sh bench/*.sh)
	NODE_PATH=/usr/share/nodejs eslint --format=unix src/server/page
	@echo clang-tidy
	@printf '%s\n' $(filter-out src/base/macos/%,$(filter %.c %.cc,$(C_FILES))) \
	    | xargs -n 8 -P $(JOBS) clang-tidy -p "$(BUILD)" --quiet

format: $(PYTHON_READY)
	@$(REQUIRE) lint
	@clang-format -i $(C_FILES) $(SHADERS)
	"$(VENV)/bin/ruff" format

# Only some shells expand the tilde in PREFIX=~/.local.
install: all
	cmake --install "$(BUILD)" --prefix "$(patsubst ~/%,$(HOME)/%,$(PREFIX))"

package:
	@$(MAKE) --no-print-directory all BUILD="$(BUILD)/package" \
	    CMAKE_FLAGS='-DRORQUAL_ALL_CARDS=ON $(CMAKE_FLAGS)'
	@$(REQUIRE) package
	cpack --config "$(BUILD)/package/CPackConfig.cmake" -B "$(abspath $(BUILD))"

clean:
	rm -rf "$(BUILD)"

$(PYTHON_READY): tests/requirements.txt
	@$(REQUIRE) python
	python3 -m venv "$(VENV)"
	"$(VENV)/bin/pip" install --quiet -r $<
	@touch "$@"
