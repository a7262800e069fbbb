// The compiled path: Python plans a call once, and from then on this runs its steps.

#include <ATen/ops/add_cpu_dispatch.h>
#include <ATen/ops/maximum_cpu_dispatch.h>
#include <ATen/ops/minimum_cpu_dispatch.h>
#include <ATen/ops/mul_cpu_dispatch.h>
#include <torch/csrc/Dtype.h>

#include "with_plan_cache.h"

#if TORCH_VERSION_MINOR >= 14
#include <torch/csrc/distributed/c10d/py/PyBackend.hpp>
#else
#include "cpp_backend.h"
#endif

namespace {

using ReleasingGil = py::call_guard<py::gil_scoped_release>;

// These read the tuples of `lowering.py`.

template <class Type>
Type get(py::handle object, const char* name) {
  return object.attr(name).cast<Type>();
}

Span to_span(py::handle place) {
  auto [slot, offset, nbytes, dtype] = place.cast<std::tuple<int, size_t, int64_t, py::handle>>();
  return {slot, offset, nbytes, reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type};
}

Message to_message(py::handle message) {
  auto [code, place, peer, is_receive] = message.cast<std::tuple<uint64_t, py::handle, int64_t, bool>>();
  return {code, to_span(place), peer, is_receive};
}

Exchange to_exchange(py::handle transfer, py::handle messages) {
  Exchange exchange{share(transfer), {}};
  for (py::handle message : messages) exchange.messages.push_back(to_message(message));
  return exchange;
}

// By their names in `lowering.py`.
const std::map<std::string, decltype(Combine::kernel)> kKernels{
    {"sum", [](Tensor& target, const Tensor& a, const Tensor& b) -> Tensor& { return at::cpu::add_out(target, a, b); }},
    {"product", at::cpu::mul_out},
    {"min", at::cpu::minimum_out},
    {"max", at::cpu::maximum_out}};

Step to_step(const py::tuple& step) {
  auto kind = step[0].cast<std::string>();
  auto number = [&](int index) { return step[index].cast<uint64_t>(); };
  auto integer = [&](int index) { return step[index].cast<int64_t>(); };
  if (kind == "allocate") return Allocate{step[1].cast<int>(), number(2)};
  if (kind == "copy") return Copy{to_span(step[1]), to_span(step[2]), step[3].cast<bool>()};
  if (kind == "combine")
    return Combine{kKernels.at(step[1].cast<std::string>()), to_span(step[2]), to_span(step[3]), to_span(step[4])};
  if (kind == "exchange") return to_exchange(step[1], step[2]);
  if (kind == "collective")
    return Collective{number(1), to_span(step[2]), to_span(step[3]), number(4), integer(5)};
  if (kind == "compare") {
    return Compare{share(step[1]),
                   number(2),
                   integer(3),
                   integer(4),
                   number(5),
                   to_exchange(step[6], step[7]),
                   to_exchange(py::none(), step[8])};
  }
  if (kind == "batch") {
    auto header = step[3].is_none() ? std::nullopt : std::optional(to_message(step[3]));
    return Batch{share(step[1]), to_message(step[2]), header, step[4].cast<bool>()};
  }
  Compute compute{share(step[1]), {}};
  for (py::handle place : step[2]) compute.spans.push_back(to_span(place));
  return compute;
}

ProgramPtr to_program(std::shared_ptr<WorkQueue> queue, py::handle owner, py::handle lowered) {
  auto program = std::make_shared<Program>(Program{std::move(queue), share(owner)});
  program->plan = share(lowered.attr("plan")), program->judge = share(lowered.attr("judge"));
  program->trace = share(lowered.attr("trace"));
  program->calls = reinterpret_cast<accel_calls*>(get<uintptr_t>(lowered, "calls"));
  for (py::handle step : lowered.attr("steps")) program->steps.push_back(to_step(step.cast<py::tuple>()));
  auto& form = program->header;
  std::tie(form.base, form.per_unit, form.per_count) =
      get<std::tuple<Header, Header, std::vector<uint64_t>>>(lowered, "header");
  if (!lowered.attr("launches").is_none()) program->launches.emplace(lowered.attr("launches"));
#define READ(name) program->name = get<decltype(program->name)>(lowered, #name)
  READ(weight), READ(slots), READ(copied_bytes), READ(reads), READ(writes), READ(apart), READ(own_share);
  READ(order), READ(is_scaled), READ(is_logged), READ(uses_python), READ(may_block), READ(only_on_caller);
  READ(is_private), READ(names_streams), READ(has_fixed_streams), READ(only_polls), READ(param_comms);
#undef READ
  return program;
}

template <class Value>
void bind_atomic(py::class_<Record, RecordPtr>& type, const char* name, std::atomic<Value> Record::* member) {
  type.def_property(
      name, [member](Record& record) { return (record.*member).load(); },
      [member](Record& record, Value value) { record.*member = value; });
}

void bind_history(py::module_& module) {
  py::class_<Record, RecordPtr> record(module, "Record");
  record.def_readonly("seq", &Record::seq)
      .def_readonly("timeout", &Record::timeout)
      .def_readonly("created", &Record::created)
      .def_property_readonly("route",
                             [](Record& record) -> py::object { return record.plan->object()[py::int_(1)]; })
      .def_property_readonly("call", [](Record& record) -> py::object {
        py::tuple plan = record.plan->object();
        if (record.sizes.empty()) return plan[0];
        py::object call = plan[0].attr("with_sizes")(c10::IntArrayRef(record.sizes).vec(), record.tag);
        record.plan = share(py::make_tuple(call, plan[1])), record.sizes.clear();
        return call;
      });
  bind_atomic(record, "started", &Record::started);
  bind_atomic(record, "finished", &Record::finished);
  bind_atomic(record, "is_awaited", &Record::is_awaited);

  py::class_<History, std::shared_ptr<History>>(module, "History")
      .def(py::init<size_t, size_t>())
      .def_readonly("length", &History::length)
      .def_property_readonly("count", [](History& history) { return history.count.load(); })
      .def("add",
           [](History& history, py::object call, py::object route, double timeout) {
             auto record = std::make_shared<Record>();
             record->plan = share(py::make_tuple(call, route));
             record->weight = get<size_t>(call, "weight"), record->timeout = timeout;
             Records forgotten;
             history.add(record, forgotten);
             return record;
           })
      .def("recent", &History::recent)
      .def("log", &History::log)
      .def("take_log", [](History& history) { return py::bytes(history.take_log()); });
}

void bind_param_comms(py::module_& module) {
  py::class_<ParamComms>(module, "ParamComms")
      .def(py::init<std::string, std::tuple<std::string, std::string>, int, int, int, int, bool, bool>())
      .def("record", &ParamComms::record<const py::function&>);
}

void bind_jobs(py::module_& module) {
  py::class_<Program, ProgramPtr>(module, "Program")
      .def(py::init(&to_program))
      .def("set_make_work",
           [](Program& program, py::handle function) { program.make_work = share(function); });

  // To Python it is the event at which the job ends.
  py::class_<DeviceWork, std::shared_ptr<DeviceWork>>(module, "DeviceWork")
      .def_property_readonly("origin", [](DeviceWork& device_work) { return device_work.origin; })
      .def("query", [](DeviceWork& device_work) { return device_work.end.query(); })
      .def(
          "synchronize", [](DeviceWork& device_work) { device_work.end.synchronize(); }, ReleasingGil())
      .def("wait", &DeviceWork::order);

  py::class_<Job, JobPtr>(module, "Job")
      .def_readonly("device_work", &Job::device_work)
      .def("check_for_lost_output", &Job::check_for_lost_output)
      .def_readonly("is_on_caller", &Job::is_on_caller)
      .def_readonly("stamp", &Job::stamp)
      .def_readonly("status", &Job::status)
      .def_readonly("outputs", &Job::outputs)
      .def("records", [](Job& job) { return std::vector(job.records.begin(), job.records.end()); })
      .def("release", &Job::release)
      .def("forget_outputs", [](Job& job) { std::exchange(job.outputs, {}); })
      .def("is_done", &Job::is_done)
      .def("has_succeeded", [](Job& job) { return bool(job.state & Job::kSucceeded); })
      .def("dispute",
           [](Job& job) {
             py::bytes headers((char*)job.gathered.data(), job.gathered.size() * sizeof(Header));
             return py::make_tuple(job.program->judge->object(), headers, job.tensors());
           })
      .def("set_error", [](Job& job, py::object error) { job.error.set(error); })
      .def("outcome", [](Job& job) {
        py::object error = job.error.object() ? job.error.object() : py::none();
        return py::make_tuple(job.operation.object(), bool(job.state & Job::kSucceeded), job.has_lost_output,
                              error);
      });
}

void bind_queue(py::module_& module) {
  py::class_<WorkQueue, std::shared_ptr<WorkQueue>>(module, "WorkQueue")
      .def(py::init([](std::shared_ptr<History> history, py::buffer callbacks, bool is_concurrent, double nap,
                       size_t most_jobs) {
        return std::make_shared<WorkQueue>(std::move(history), Count(callbacks), is_concurrent, nap,
                                           most_jobs);
      }))
      .def("add",
           [](std::shared_ptr<WorkQueue> queue, py::handle owner, py::object operation, RecordPtr record,
              bool here, bool may_block) {
             Program program{.queue = queue, .owner = share(owner), .steps = {Start{}}};
             auto job = std::make_shared<Job>(std::make_shared<Program>(std::move(program)));
             job->operation.set(operation), job->records.push_back(record), job->state = Job::kAdopted;
             job->is_in_python = job->uses_python = true, job->may_block = may_block;
             operation.attr("native") = job;
             queue->add(job, here ? WorkQueue::kOnCaller : WorkQueue::kQueued);
           })
      .def("use_streams", &WorkQueue::use_streams)
      .def("sweep", &WorkQueue::sweep)
      .def("last_on_device", [](WorkQueue& queue) { return queue.streams().last(); })
      .def("note_call_in_python", [](WorkQueue& queue) { queue.streams().note_call_in_python(); })
      .def("on_device", [](WorkQueue& queue) { return queue.streams().unfinished(); })
      .def("count_ended", [](WorkQueue& queue) { return queue.streams().count_ended.load(); })
      .def("set_timeout", [](WorkQueue& queue, double seconds) { queue.timeout = seconds; })
      .def("adopt", &WorkQueue::adopt)
      .def("backlog", &WorkQueue::backlog)
      .def("clear", &WorkQueue::clear)
      .def("current", &WorkQueue::current)
      .def("fail_pending", &WorkQueue::fail_pending)
      .def("running", &WorkQueue::running)
      .def("stop", &WorkQueue::stop)
      .def("thread_inside", &WorkQueue::thread_inside)
      .def("unfinished", &WorkQueue::unfinished)
      .def("help", &WorkQueue::help, ReleasingGil())
      .def("serve", &WorkQueue::serve, ReleasingGil())
      .def("wait_until_quiet", &WorkQueue::wait_until_quiet, ReleasingGil());

  module.def("start_stamps", [](uint64_t last) { stamps = last; });
  module.def("next_stamp", [] { return ++stamps; });
}

void bind_plan_cache(py::module_& module) {
  py::class_<PlanCache, std::shared_ptr<PlanCache>>(module, "PlanCache")
      .def(py::init([](py::object adapter, WorkPtr finished, py::buffer open) {
        return std::make_shared<PlanCache>(adapter, finished, Count(open));
      }))
      .def("clear", &PlanCache::clear)
      .def("take_batch", &PlanCache::take_batch);

  py::class_<CompiledWork, Work, c10::intrusive_ptr<CompiledWork>> work(module, "CompiledWork");
  work.def("move_to_python", &CompiledWork::move_to_python);
  auto wait = [](CompiledWork& work, py::object timeout) {
    return timeout.is_none() ? work.wait(kNoTimeout) : work.in_python().attr("wait")(timeout).cast<bool>();
  };
  work.def("wait", wait, py::arg("timeout") = py::none());
  // torch's own bindings of these warn, or turn an exception or a future into a plainer object.
  work.def("get_future", [](py::object self) {
    auto& work = self.cast<CompiledWork&>();
    if (!work.ends_soon()) return work.in_python().attr("get_ordered_future")();
    return work.adapter().call<py::object>("finished_future", self, work.jobs[0]->outputs);
  });
  for (const char* name : {"exception", "is_success", "result", "source_rank", "synchronize", "get_future_result",
                           "get_ordered_future", "_get_duration", "_get_op_type"}) {
    work.def(name, [name](CompiledWork& work) { return work.in_python().attr(name)(); });
  }

#if TORCH_VERSION_MINOR >= 14
  // In place of Backend.__init__. A class of our own would keep torch from finding a Python subclass's
  // methods.
  module.def("init_backend", [](py::handle self, std::shared_ptr<PlanCache> plan_cache, int rank, int size) {
    auto* type = py::detail::get_type_info(typeid(Backend));
    auto part = reinterpret_cast<py::detail::instance*>(self.ptr())->get_value_and_holder(type);
    part.value_ptr() = static_cast<Backend*>(new WithPlanCache<PyBackend>(std::move(plan_cache), rank, size));
    type->init_instance(part.inst, nullptr);
  });
#else
  bind_cpp_backend(module);
  using BackendWithPlanCache = WithPlanCache<CppBackend>;
  py::class_<BackendWithPlanCache, CppBackend, c10::intrusive_ptr<BackendWithPlanCache>>(
      module, "BackendWithPlanCache")
      .def(py::init([](py::object target, std::shared_ptr<PlanCache> plan_cache) {
        return c10::make_intrusive<BackendWithPlanCache>(std::move(plan_cache), target);
      }));
#endif
}

}  // namespace

PYBIND11_MODULE(compiled_path, module) {
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
  message_class = py::module_::import("accel_plugins").attr("Message");
  bind_history(module);
  bind_param_comms(module);
  bind_jobs(module);
  bind_queue(module);
  bind_plan_cache(module);
}
