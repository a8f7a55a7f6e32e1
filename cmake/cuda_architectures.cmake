# Which GPUs to build for. An architecture is a compute capability without its point: 86 for 8.6.

# Ampere, Ada, Hopper, and Blackwell in data centres, in desktops and in the DGX Spark.
set(RORQUAL_SUPPORTED_CARDS 80 89 90 100 120 121)

# The cards in this machine; or all that we support, if there is none or the build is a package.
# Those that the toolkit does not know get PTX, which the driver compiles when the program starts.
function(choose_cuda_architectures out)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET)
  string(REPLACE "." "" cards "${cards}")
  string(REGEX MATCHALL "[0-9]+" cards "${cards}")
  list(FILTER cards INCLUDE REGEX "^([89].|...)$") # Ampere and later
  set(wants_ptx FALSE)
  if(failed OR NOT cards OR RORQUAL_ALL_CARDS)
    set(cards ${RORQUAL_SUPPORTED_CARDS})
    set(wants_ptx TRUE) # for cards that are not in the list
  endif()

  list(REMOVE_DUPLICATES cards)
  set(chosen "")
  foreach(card ${cards})
    if(NOT card IN_LIST known)
      set(wants_ptx TRUE)
    elseif(card EQUAL 90)
      list(APPEND chosen 90a-real) # with Hopper's own instructions
    else()
      list(APPEND chosen ${card}-real)
    endif()
  endforeach()
  if(wants_ptx AND "100-real" IN_LIST chosen)
    list(APPEND chosen 100-virtual) # which costs no further compiling
  elseif(wants_ptx)
    list(APPEND chosen 90-virtual)
  endif()
  set(${out} ${chosen} PARENT_SCOPE)
endfunction()

# Of a list in CMake's form, the numbers of those that get machine code, with spaces between them.
# It is empty where the list is one of CMake's words, such as `native`.
function(list_machine_code out)
  list(FILTER ARGN EXCLUDE REGEX "-virtual$")
  string(REGEX MATCHALL "[0-9]+" numbers "${ARGN}")
  list(JOIN numbers " " numbers)
  set(${out} "${numbers}" PARENT_SCOPE)
endfunction()
