cmake_minimum_required(VERSION 3.20)
project(distq-runner LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Python only says where the wheel is. The program does not link to it.
if(NOT MLX_ROOT)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m mlx --cmake-dir
    OUTPUT_VARIABLE MLX_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no mlx. Pass -DPython_EXECUTABLE=PATH.")
  endif()
endif()
find_package(MLX CONFIG REQUIRED)

find_package(ICU COMPONENTS uc i18n)
if(NOT ICU_FOUND)
  message(FATAL_ERROR "The tokenizer needs ICU. Run: apt-get install libicu-dev, or "
                      "brew install icu4c and pass -DICU_ROOT=$(brew --prefix icu4c).")
endif()

add_executable(distq-runner main.cpp model.cpp tokenizer.cpp)
target_compile_options(distq-runner PRIVATE -Wall -Wextra)
target_link_libraries(distq-runner PRIVATE mlx ICU::uc ICU::i18n)
