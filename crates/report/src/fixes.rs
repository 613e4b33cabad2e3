//! The usual fix for each kind of holder.

use elbowroom_holders::{Cause, Holder, Kind};

/// A phrase that can follow "Try:".
pub fn fix(holder: &Holder) -> String {
    let Holder { drop_path, .. } = holder;
    // What follows the last arrow is the name in the user's own function.
    let name = drop_path.rsplit(" → ").next().unwrap_or(drop_path);
    match holder.cause {
        Cause::Variable if holder.kind == Kind::Gradients => format!("zero_grad(set_to_none=True) for {name}"),
        Cause::Variable if holder.kind == Kind::OptimizerState => {
            format!("del {}", name.strip_suffix(".state").unwrap_or(name))
        }
        Cause::Variable => format!("del {}", name.trim_end_matches(".param_groups").trim_end_matches(".param_lists")),
        Cause::Container if holder.kind.is_of_a_model() => format!("emptying {name}, which keeps whole models alive"),
        Cause::Container => {
            format!("emptying {name} or limiting its length, or storing .item() or .cpu() values in it")
        }
        Cause::View => format!("storing a .clone() in {name}, because a view keeps the whole original tensor alive"),
        Cause::Graph if name.ends_with(".grad") => {
            format!("{name} = None after use, or torch.autograd.grad instead of backward(create_graph=True)")
        }
        Cause::Graph => {
            format!("storing .detach() or .item() values in {name}, or torch.no_grad() if you do not call backward()")
        }
        Cause::Closure => format!("deleting {name}, because its closure holds this memory"),
        Cause::Thread => "stopping and joining the thread, and emptying its queue".into(),
        Cause::Generator => format!("closing the generator or coroutine in {name}, or running it to its end"),
        Cause::Cache => format!("{name}.cache_clear(), and not using lru_cache on methods or with tensors"),
        Cause::Output => "%reset -f out to clear the saved outputs, and ending such cells with a semicolon".into(),
        Cause::Hook => "calling remove() on the handle that you got when you registered the hook".into(),
        Cause::Traceback if drop_path.starts_with("sys.last_") => {
            "sys.last_value = sys.last_traceback = sys.last_exc = None".into()
        }
        Cause::Traceback => {
            "keeping str(error) instead of the exception, whose traceback holds all local variables".into()
        }
        Cause::Cycle => {
            let cycle = holder.cycle.as_ref().map_or(String::new(), |cycle| format!(" {cycle}"));
            match holder.is_in_graph_cycle {
                true => format!(
                    "breaking the reference cycle{cycle}: use ctx.save_for_backward for outputs, \
                     and detach() in a pack hook"
                ),
                false => format!("gc.collect(), and breaking the reference cycle{cycle}"),
            }
        }
        Cause::Autocast => "entering autocast once per step, or torch.clear_autocast_cache()".into(),
        Cause::Workspace => {
            "fewer streams and threads, because each has a cuBLAS workspace; CUBLAS_WORKSPACE_CONFIG sets its size"
                .into()
        }
        Cause::Native => "letting the running loop or library call finish: it holds this memory, not a variable".into(),
        Cause::Unexplained if holder.origin().is_some() => {
            "checking the line that allocated it: only native (C++) code holds this memory".into()
        }
        Cause::Unexplained => {
            "--origins, to see which line allocated the memory that only native (C++) code holds".into()
        }
    }
}
