// Python bindings. They take addresses, so this module is private: ehat_kernels.backends.cpu checks
// every view against its tensor, and every id and offset against its limit, just before each call.
#include "casters.h"
#include "runtime.h"

namespace py = pybind11;
using namespace ehat;

using Indices = std::vector<Index>;

// A Python list of them would take longer to build than the lookup.
static Indices int64s_at(std::uintptr_t address, Index count) {
  const auto* first = reinterpret_cast<const Index*>(address);
  return {first, first + count};
}

PYBIND11_MODULE(_cpu, m) {
  dlpack::meet_torch();
  using Matrices = std::vector<Matrix>;
  const py::call_guard<py::gil_scoped_release> no_gil;

  py::class_<Attention>(m, "Attention")
      .def(py::init([](Batch q, Batch k, Batch v, Batch out, std::uintptr_t stats,
                       Index stats_stride, Index sequences, Index heads, Indices query_offsets,
                       Indices key_offsets, std::uintptr_t key_mask, Index key_mask_stride,
                       Index reach_back, Index reach_ahead, float scale, Dropout dropout, Bias bias,
                       Index group) {
        return Attention{q,
                         k,
                         v,
                         out,
                         reinterpret_cast<float*>(stats),
                         stats_stride,
                         sequences,
                         heads,
                         std::move(query_offsets),
                         std::move(key_offsets),
                         reinterpret_cast<const std::uint8_t*>(key_mask),
                         key_mask_stride,
                         reach_back,
                         reach_ahead,
                         scale,
                         dropout,
                         bias,
                         group};
      }));

  py::class_<Kernels>(m, "Kernels")
      .def(
          "matmul",
          [](const Kernels& k, Matrices left, Matrices right, Matrix out, Matrix bias,
             Matrix multiplier, Matrix addend, int activation, Matrix slope, Matrix left_sums,
             bool bf16_inputs, int threads) {
            k.matmul({std::move(left), std::move(right), out, bias, multiplier, addend,
                      Activation(activation), slope, left_sums, bf16_inputs},
                     threads);
          },
          no_gil)
      .def(
          "attention_forward",
          [](const Kernels& k, const Attention& p, int threads) {
            k.attention_forward(p, threads);
          },
          no_gil)
      .def(
          "attention_backward",
          [](const Kernels& k, const Attention& p, Batch out_grad, Batch q_grad, Batch k_grad,
             Batch v_grad, Bias bias_grad, int threads) {
            k.attention_backward(p, {out_grad, q_grad, k_grad, v_grad, bias_grad}, threads);
          },
          no_gil)
      .def(
          "layer_norm_forward",
          [](const Kernels& k, Matrix x, Matrix residual, Matrix weight, Matrix bias, Matrix total,
             Matrix out, float eps, Dropout dropout, bool is_rms, float boost, int threads) {
            k.layer_norm_forward(
                {x, residual, weight, bias, total, out, eps, dropout, is_rms, boost}, threads);
          },
          no_gil)
      .def(
          "layer_norm_backward",
          [](const Kernels& k, Matrix grad, Matrix total, Matrix weight, Matrix x_grad,
             Matrix residual_grad, Matrix weight_grad, Matrix bias_grad, float eps, Dropout dropout,
             bool is_rms, float boost, int threads) {
            k.layer_norm_backward({grad, total, weight, x_grad, residual_grad, weight_grad,
                                   bias_grad, eps, dropout, is_rms, boost},
                                  threads);
          },
          no_gil)
      .def(
          "embedding_forward",
          [](const Kernels& k, std::uintptr_t ids, Matrix table, Matrix out, int threads) {
            k.embedding_forward(int64s_at(ids, out.rows), table, out, threads);
          },
          no_gil)
      .def(
          "embedding_backward",
          [](const Kernels& k, std::uintptr_t ids, Matrix grad, Matrix table_grad, Index padding_id,
             int threads) {
            k.embedding_backward(int64s_at(ids, grad.rows), grad, table_grad, padding_id, threads);
          },
          no_gil)
      .def(
          "dropout",
          [](const Kernels& k, Matrix x, Matrix out, Dropout dropout, int threads) {
            k.dropout(x, out, dropout, threads);
          },
          no_gil)
      .def(
          "add",
          [](const Kernels& k, Matrix a, Matrix b, Matrix out, int threads) {
            k.add(a, b, out, threads);
          },
          no_gil)
      .def(
          "cross_entropy",
          [](const Kernels& k, Matrix logits, Indices labels, std::uintptr_t losses,
             float smoothing, bool with_grad, int threads) {
            k.cross_entropy(
                {logits, std::move(labels), reinterpret_cast<float*>(losses), smoothing, with_grad},
                threads);
          },
          no_gil)
      .def(
          "divergence",
          [](const Kernels& k, Matrix logits, Matrix teacher_logits, Indices labels,
             std::uintptr_t losses, float temperature, bool with_grad, int threads) {
            k.divergence({logits, teacher_logits, std::move(labels),
                          reinterpret_cast<float*>(losses), temperature, with_grad},
                         threads);
          },
          no_gil)
      .def(
          "rotary",
          [](const Kernels& k, Matrix x, Matrix cos_sin, Matrix out, bool backwards, int threads) {
            k.rotary({x, cos_sin, out, backwards}, threads);
          },
          no_gil)
      .def(
          "gate",
          [](const Kernels& k, Matrix gate, Matrix up, Matrix product, Matrix grad,
             Matrix gate_grad, Matrix up_grad, int activation, int threads) {
            k.gate({gate, up, product, grad, gate_grad, up_grad, Activation(activation)}, threads);
          },
          no_gil)
      .def(
          "adamw",
          [](const Kernels& k, std::vector<AdamWSlot> slots, double lr, double beta1, double beta2,
             double eps, double weight_decay, double grad_scale, bool active_only, int threads) {
            k.adamw(
                {std::move(slots), lr, beta1, beta2, eps, weight_decay, grad_scale, active_only},
                threads);
          },
          no_gil)
      .def(
          "peak_flops",
          [](const Kernels& k, bool bf16, int threads) { return k.peak_flops(bf16, threads); },
          no_gil);

  py::class_<Step>(m, "Step").def(
      py::init([](int op, std::vector<int> operands, int activation, float eps, bool is_rms,
                  Index reach_back, Index reach_ahead, std::optional<float> scale) {
        return Step{Op(op),      operands, Activation(activation), eps, is_rms, reach_back,
                    reach_ahead, scale};
      }));

  py::class_<Plan>(m, "Plan").def(py::init<std::vector<Step>>());

  py::class_<Run>(m, "Run")
      .def(py::init([](Tensor x, std::vector<Launch> launches, bool for_backward,
                       std::optional<int> autocast) {
        return Run(x, std::move(launches), for_backward,
                   autocast ? std::optional(Element(*autocast)) : std::nullopt);
      }))
      .def("kept_bytes", &Run::kept_bytes)
      .def("result_shape", &Run::result_shape)
      .def("workspace_bytes", &Run::workspace_bytes)
      .def(
          "__call__",
          [](const Run& run, const Kernels& k, std::uintptr_t workspace, std::uintptr_t kept,
             std::uintptr_t result, int threads) {
            run(k, reinterpret_cast<char*>(workspace), reinterpret_cast<char*>(kept),
                reinterpret_cast<char*>(result), threads);
          },
          no_gil);

  py::class_<Backward>(m, "Backward")
      .def(py::init<const Run&, Tensor, Tensor, Tensor, std::vector<Tensor>>())
      .def("workspace_bytes", &Backward::workspace_bytes)
      .def(
          "__call__",
          [](const Backward& backward, const Kernels& k, std::uintptr_t workspace, int threads) {
            backward(k, reinterpret_cast<char*>(workspace), threads);
          },
          no_gil);

  py::class_<Pool, std::shared_ptr<Pool>>(m, "Pool")
      .def(py::init<Index>())
      .def("empty", dlpack::empty_in);

  m.def("zero_outside", zero_outside, no_gil);
  m.def("instruction_sets", instruction_sets, py::return_value_policy::reference);
}
