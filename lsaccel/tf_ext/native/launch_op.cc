// One TensorFlow op for every kernel: it finds the memory and the stream, and launcher.h does the rest.
//
// `program` and `shapes` lie on the host, so that sizes never wait for the GPU. The program leaves the grid,
// the integer arguments, and then each new output's rank and dimensions.

#include <memory>

#include "launcher.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "xla/stream_executor/stream.h"

namespace lsaccel {
namespace {

namespace tf = tensorflow;

void check(const absl::Status& status) {
  if (!status.ok()) throw status;
}

// Finds the memory of one launch's tensors, in argument order.
class Binder {
 public:
  Binder(tf::OpKernelContext* context, Handle stream) : context_(context), stream_(stream) {}

  const void* read(int input) {
    const tf::Tensor& tensor = context_->input(input);
    if (aligned(tensor)) return tensor.data();
    copies_.push_back(copy_of(tensor));
    return copies_.back().data();
  }

  void* create(int output, const tf::TensorShape& shape) {
    tf::Tensor* tensor = nullptr;
    check(context_->allocate_output(output, shape, &tensor));
    return tensor->data();
  }

  // Takes over the input's memory, unless another op still needs it.
  void* take_over(int input, int output) {
    const tf::Tensor& source = context_->input(input);
    tf::Tensor* tensor = nullptr;
    if (!aligned(source) || !context_->forward_input_to_output_with_shape(input, output, source.shape(), &tensor)) {
      context_->set_output(output, copy_of(source));
      tensor = context_->mutable_output(output);
    }
    return tensor->data();
  }

  // As TensorFlow's own optimizers do, it leaves the old memory to any reader that still holds it.
  void* variable(int input) {
    tf::core::RefCountPtr<tf::Var> variable;
    check(tf::LookupResource(context_, context_->input(input).flat<tf::ResourceHandle>()(0), &variable));
    variables_.push_back(std::move(variable));
    locks_.emplace_back(*variables_.back()->mu());
    tf::Tensor* tensor = variables_.back()->tensor();
    if (!tensor->IsInitialized()) throw std::invalid_argument("a variable has no value yet");
    if (!tensor->RefCountIsOne() || !aligned(*tensor)) *tensor = copy_of(*tensor);
    return tensor->data();
  }

 private:
  static bool aligned(const tf::Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0; }

  tf::Tensor copy_of(const tf::Tensor& source) {
    tf::Tensor copy;
    check(context_->allocate_temp(source.dtype(), source.shape(), &copy));
    copy_on_device(stream_, copy.data(), source.data(), source.TotalBytes());
    return copy;
  }

  tf::OpKernelContext* const context_;
  const Handle stream_;
  std::vector<tf::Tensor> copies_;
  std::vector<tf::core::RefCountPtr<tf::Var>> variables_;
  std::vector<std::unique_lock<tf::mutex>> locks_;
};

class LaunchOp : public tf::OpKernel {
 public:
  explicit LaunchOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    Launcher::Description kernel;
    OP_REQUIRES_OK(context, context->GetAttr("image", &kernel.image));
    OP_REQUIRES_OK(context, context->GetAttr("entry", &kernel.entry));
    OP_REQUIRES_OK(context, context->GetAttr("signature", &kernel.signature));
    OP_REQUIRES_OK(context, context->GetAttr("floats", &kernel.floats));
    OP_REQUIRES_OK(context, context->GetAttr("block", &kernel.block));
    OP_REQUIRES_OK(context, context->GetAttr("shared_memory", &kernel.shared_memory));
    OP_REQUIRES_OK(context, context->GetAttr("S", &shape_count_));
    integer_count_ = std::count(kernel.signature.begin(), kernel.signature.end(), kInteger);
    variable_count_ = std::count(kernel.signature.begin(), kernel.signature.end(), kVariable);
    launcher_ = std::make_unique<Launcher>(std::move(kernel));
  }

  void Compute(tf::OpKernelContext* context) override {
    try {
      launch(context);
    } catch (const absl::Status& status) {
      context->SetStatus(status);
    } catch (const std::logic_error& error) {
      context->SetStatus(absl::InvalidArgumentError(error.what()));
    } catch (const std::exception& error) {
      context->SetStatus(absl::InternalError(error.what()));
    }
  }

 private:
  std::vector<int64_t> evaluate_sizes(tf::OpKernelContext* context) const {
    std::vector<int32_t> dimensions;
    for (int input = 1; input <= shape_count_; ++input) {
      const auto shape = context->input(input).flat<int32_t>();
      dimensions.insert(dimensions.end(), shape.data(), shape.data() + shape.size());
    }
    const auto program = context->input(0).flat<int32_t>();
    return evaluate(program.data(), program.size(), dimensions);
  }

  void launch(tf::OpKernelContext* context) {
    const std::vector<int64_t> sizes = evaluate_sizes(context);
    const Handle stream = context->op_device_context()->stream()->platform_specific_handle().stream;
    Binder binder(context, stream);
    std::vector<const void*> pointers;
    size_t next_size = Launcher::kGridAxes + integer_count_;
    int next_variable = 1 + shape_count_, next_input = next_variable + variable_count_, next_output = 0;
    for (const char role : launcher_->kernel.signature) {
      if (role == kRead) pointers.push_back(binder.read(next_input++));
      if (role == kInOut) pointers.push_back(binder.take_over(next_input++, next_output++));
      if (role == kVariable) pointers.push_back(binder.variable(next_variable++));
      if (role == kOut) {
        tf::TensorShape shape;
        for (int64_t rank = sizes.at(next_size++); rank > 0; --rank) check(shape.AddDimWithStatus(sizes.at(next_size++)));
        pointers.push_back(binder.create(next_output++, shape));
      }
    }
    launcher_->launch(stream, sizes, pointers);
  }

  int shape_count_ = 0, integer_count_ = 0, variable_count_ = 0;
  std::unique_ptr<Launcher> launcher_;
};

#define REGISTER_LAUNCH_OP(name, variables)                                                                    \
  REGISTER_OP(name)                                                                                            \
      .Input("program: int32").Input("shapes: S * int32") variables.Input("inputs: Tin").Output("outputs: Tout") \
      .Attr("S: int >= 0").Attr("Tin: list(type) >= 0").Attr("Tout: list(type) >= 0")                          \
      .Attr("image: string").Attr("entry: string").Attr("signature: string").Attr("floats: list(float)")       \
      .Attr("block: int").Attr("shared_memory: int")                                                           \
      .SetShapeFn(tf::shape_inference::UnknownShape)

// Two names, because TensorFlow treats any op that can take a variable as having side effects.
REGISTER_LAUNCH_OP("LsaccelLaunch", );
REGISTER_LAUNCH_OP("LsaccelUpdate", .Input("variables: V * resource").Attr("V: int >= 1"));
REGISTER_KERNEL_BUILDER(Name("LsaccelLaunch").Device(tf::DEVICE_GPU).HostMemory("program").HostMemory("shapes"), LaunchOp);
REGISTER_KERNEL_BUILDER(
    Name("LsaccelUpdate").Device(tf::DEVICE_GPU).HostMemory("program").HostMemory("shapes").HostMemory("variables"),
    LaunchOp);

}  // namespace
}  // namespace lsaccel

extern "C" __attribute__((visibility("default"))) void lsaccel_add_image(const char* name, const char* cubin, size_t size) {
  lsaccel::Images::get().add(name, std::string(cubin, size));
}
