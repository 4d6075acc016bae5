# What is fetched for GGUF, with the SHA-256 of each file. The converter and the programs are of about the same date,
# so that the programs load all that the converter writes: move them together.

# A source package that holds a whole checkout of llama.cpp, at commit af6528e6d.
converter:
  requirement: llama-cpp-python==0.3.24
  sha256: f610476c5c737366859dad2315ed7948b1580202f5d139bd0b3437718d6d7092

# conda-forge's build for Linux on x86-64, then the libraries that it links to.
programs:
  llama.cpp-9222-cpu_mkl_h261e0c4_0.conda: 4d5b097a4996dc407c01f4ff3351a88e0763b392f8547f2b7fa16a18b049be2c
  mkl-2026.1.0-hd2095e1_245.conda: a2699b4db5f93ae7211249f5b8df4981c22765c392cc6d34c18d76994fe3b327
  llvm-openmp-23.1.3-h7148c6a_1.conda: 250d9e8413c3e45a97626e03125fcce2c172b41bcb8e6226717c467d6e9327c9
  _openmp_mutex-4.5-8_kmp_llvm.conda: b8de006376660eb12c7fc40803c97e1480bf4bc1253f0d59694b12f81b52fe14
  libgcc-16.2.0-ha9f2e26_7.conda: e031634c3a928f9594eba868bc46ef5230d6571a364a0c63215b06c4563bfcea
  libstdcxx-16.2.0-h934c35e_7.conda: fa7018298629fc429971fffd6ecba3d27a7b02e4e890d6a93ea01ffebe8cb745
  openssl-3.6.5-h781a0a9_0.conda: 9c1533f1cf784f0e250919c0c9762d0b0e6bc727a79290ffb7cea1ceca1d038c
  libvulkan-loader-1.4.357.0-h0e34353_2.conda: a70c25b66321ee77f9892b205e3247263c400803f543dc8aca53d569a59c5a77
