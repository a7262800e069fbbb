// The compiled path: Python plans a call once, and from then on this runs its route without the GIL.

#include <ATen/ops/from_blob.h>

#include "with_plan_cache.h"

#if TORCH_VERSION_MINOR >= 14
#include <torch/csrc/distributed/c10d/py/PyBackend.hpp>
#else
#include "cpp_backend.h"
#endif

namespace {

using ReleasingGil = py::call_guard<py::gil_scoped_release>;

Place to_place(py::handle place) {
  auto [slot, offset] = place.cast<std::pair<int, size_t>>();
  return {slot, offset};
}

// Reads one of the tuples that `lowering.py` makes.
Step to_step(const py::tuple& step) {
  auto kind = step[0].cast<std::string>();
  auto number = [&](int index) { return step[index].cast<uint64_t>(); };
  if (kind == "allocate") return Allocate{step[1].cast<int>(), number(2)};
  if (kind.starts_with("copy")) return Copy{to_place(step[1]), to_place(step[2]), number(3), kind != "copy"};
  if (kind == "compare") {
    return Compare{number(1), step[2].cast<std::string>(), step[3].cast<std::string>(),
                   step[4].cast<int64_t>()};
  }
  if (kind == "collective") {
    return Collective{number(1), to_place(step[2]), to_place(step[3]), number(4), step[5].cast<int64_t>()};
  }
  Exchange exchange;
  for (py::handle message : step[1]) {
    auto [code, place, count, peer, is_receive] =
        message.cast<std::tuple<uint64_t, py::object, uint64_t, int64_t, bool>>();
    exchange.push_back({code, to_place(place), count, peer, is_receive});
  }
  return exchange;
}

void bind_jobs(py::module_& module) {
  py::class_<Program, std::shared_ptr<Program>>(module, "Program")
      .def(py::init([](std::shared_ptr<WorkQueue> queue, py::object plan, size_t weight, py::list steps,
                       size_t slots, std::vector<int> writes, std::vector<int> apart, bool copies_input,
                       std::string logged, py::object make_work) {
        auto program = std::make_shared<Program>();
        program->queue = std::move(queue);
        program->plan = std::make_shared<Target>(plan), program->weight = weight;
        program->copies_input = copies_input, program->logged = logged;
        program->make_work.set(make_work);
        for (py::handle step : steps) program->steps.push_back(to_step(step.cast<py::tuple>()));
        std::tie(program->slots, program->writes, program->apart) = std::tie(slots, writes, apart);
        return program;
      }));

  py::class_<Entry, std::shared_ptr<Entry>>(module, "Entry")
      .def("read",
           [](Entry& entry) {
             return py::make_tuple(entry.plan->object(), entry.tag, entry.seq, entry.timeout, entry.created);
           })
      .def_property_readonly("is_awaited", [](Entry& entry) { return entry.is_awaited.load(); })
      .def("note_wait", [](Entry& entry) { entry.is_awaited = true; })
      .def("times", [](Entry& entry) { return std::pair(entry.started.load(), entry.finished.load()); });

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
      .def_readonly("has_lost_output", &Job::has_lost_output)
      .def("entries", [](Job& job) { return std::vector(job.entries.begin(), job.entries.end()); })
      .def("release", &Job::release)
      .def("forget_outputs", [](Job& job) { std::exchange(job.outputs, {}); })
      .def("is_done", &Job::is_done)
      .def("has_succeeded", [](Job& job) { return bool(job.state & Job::kSucceeded); })
      .def("headers", [](Job& job) { return py::bytes(job.headers); })
      .def("set_error", [](Job& job, py::object error) { job.error.set(error); })
      .def("outcome",
           [](Job& job) {
             py::object error = job.error.object() ? job.error.object() : py::none();
             return py::make_tuple(job.operation.object(), bool(job.state & Job::kSucceeded), error);
           })
      // By address, since the caller's own tensors may have been given other memory.
      .def("tensors", [](Job& job) {
        Tensors views;
        for (auto& each : job.memory) {
          int64_t count = each.nbytes / each.tensor.itemsize();
          views.push_back(at::from_blob(each.data, {count}, each.tensor.options()));
        }
        return views;
      });
}

void bind_queue(py::module_& module) {
  py::class_<WorkQueue, std::shared_ptr<WorkQueue>>(module, "WorkQueue")
      .def(py::init([](py::object owner, uintptr_t calls, py::dict pending, py::dict launches,
                       py::dict callbacks, py::kwargs given) {
        auto flag = [&](const char* name) { return given[name].cast<bool>(); };
        WorkQueue::Settings settings{flag("is_concurrent"),
                                     flag("may_block"),
                                     flag("only_on_caller"),
                                     flag("names_streams"),
                                     flag("has_fixed_streams"),
                                     given["history_length"].cast<size_t>(),
                                     given["history_weight"].cast<size_t>(),
                                     given["nap_seconds"].cast<double>()};
        return std::make_shared<WorkQueue>(owner, (accel_calls*)calls, pending, launches, callbacks,
                                           settings);
      }))
      .def("use_streams", &WorkQueue::use_streams)
      .def("sweep", &WorkQueue::sweep)
      .def("last_on_device", [](WorkQueue& queue) { return queue.streams().last(); })
      .def("note_call_in_python", [](WorkQueue& queue) { queue.streams().note_call_in_python(); })
      .def("on_device", [](WorkQueue& queue) { return queue.streams().unfinished(); })
      .def("count_ended", [](WorkQueue& queue) { return queue.streams().count_ended.load(); })
      .def("log", &WorkQueue::log)
      .def("take_log", [](WorkQueue& queue) { return py::bytes(queue.take_log()); })
      .def("set_timeout", [](WorkQueue& queue, double seconds) { queue.timeout = seconds; })
      .def("add_to_count", [](WorkQueue& queue, uint64_t number) { return queue.sequence() += number; })
      .def("adopt", &WorkQueue::adopt)
      .def("backlog", &WorkQueue::backlog)
      .def("clear", &WorkQueue::clear)
      .def("fail_pending", &WorkQueue::fail_pending)
      .def("history", &WorkQueue::history)
      .def("running", &WorkQueue::running)
      .def("stop", &WorkQueue::stop)
      .def("unfinished", &WorkQueue::unfinished)
      .def("let_go", &WorkQueue::let_go)
      .def("hold", &WorkQueue::hold)
      .def("help", &WorkQueue::help, ReleasingGil())
      .def("serve", &WorkQueue::serve, ReleasingGil())
      .def("wait_until_quiet", &WorkQueue::wait_until_quiet, ReleasingGil());

  module.def("start_stamps", [](uint64_t last) { stamps = last; });
  module.def("next_stamp", [] { return ++stamps; });
}

void bind_plan_cache(py::module_& module) {
  py::class_<PlanCache, std::shared_ptr<PlanCache>>(module, "PlanCache")
      .def(py::init<py::object, WorkPtr, py::dict>())
      .def("take_batch", &PlanCache::take_batch);

  py::class_<CompiledWork, Work, c10::intrusive_ptr<CompiledWork>> work(module, "CompiledWork");
  work.def("move_to_python", &CompiledWork::move_to_python);
  auto wait = [](CompiledWork& work, py::object timeout) {
    return timeout.is_none() ? work.wait(kNoTimeout) : work.in_python().attr("wait")(timeout).cast<bool>();
  };
  work.def("wait", wait, py::arg("timeout") = py::none());
  // torch's own bindings of these warn, or turn an exception or a future into a plainer object.
  work.def("get_future", [](CompiledWork& work) { return work.in_python().attr("get_ordered_future")(); });
  for (const char* name : {"exception", "is_success", "result", "source_rank", "synchronize"}) {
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
  bind_jobs(module);
  bind_queue(module);
  bind_plan_cache(module);
}
