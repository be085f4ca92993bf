#pragma once

#include <torch/types.h>

std::tuple<torch::Tensor, torch::Tensor> bin_sums(torch::Tensor values, torch::Tensor index,
                                                  int64_t bins);
void write_cache(torch::Tensor cache, torch::Tensor rows, torch::Tensor slots);
torch::Tensor polynomial(torch::Tensor x, std::vector<double> coefficients);
torch::Tensor sum_of_list(std::vector<torch::Tensor> tensors);
void fill_at(int64_t address, int64_t n);
torch::Tensor from_a_freed_copy(torch::Tensor x);
torch::Tensor from_host_memory(torch::Tensor x);
