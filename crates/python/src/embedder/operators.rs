//! The operator seam's listener. It sees each of torch's operators and its tensors before it runs, on every thread,
//! and changes nothing about the call.

use std::ffi::CStr;

use elbowroom_capi::{
    abi::{Listener, NodeKey, Operator, Pointer},
    current_stream, devices, runtime, seam,
};
use elbowroom_core::{
    Address, Device, Exposure, Manager, Operand, OperatorCall, OperatorKind, SMALLEST_STEERED, SMALLEST_WEIGHT,
};
use elbowroom_runtime::{Need, unless_panic};

use super::{collection, users::with_memory_users};
use crate::{
    cpython::{
        helper_thread::{holds_the_gil, is_python_thread},
        interruption::{unless_failed, with_the_gil},
    },
    torch::{
        exports, offloading,
        operator_bounds::BeforeOperator,
        recomputation, regions, seals,
        storages::{before_write, touch},
    },
};

/// Operators that hand their tensors to a communication library.
const COLLECTIVES: [&[u8]; 4] = [b"c10d::", b"_c10d_functional", b"symm_mem::", b"record_param_comms"];

pub static LISTENER: Listener =
    Listener { key_to_tape, enter, end_taping, leave, wants_gathers, wants_view, enter_node, stage, unstage };

extern "C" fn key_to_tape(device: i32, signature: u64) -> u64 {
    let managed = devices().get(Device::at(device)).filter(|_| runtime().operators().has(Need::Offloading));
    managed.and_then(|managed| unless_panic(|| managed.lock().activations().key_to_tape(signature))?).unwrap_or(0)
}

/// # Safety
/// The operator's name and tensors must be valid.
unsafe extern "C" fn enter(operator: &Operator) -> bool {
    // SAFETY: passed on to the caller. The list may be empty, but is never null.
    let tensors = unsafe { std::slice::from_raw_parts(operator.tensors, operator.tensor_count) };
    // SAFETY: as above.
    let name = || unsafe { CStr::from_ptr(operator.name) };
    // SAFETY: as above.
    let operands = unsafe { std::slice::from_raw_parts(operator.operands, operator.tensor_count) };
    let operators = runtime().operators();
    unless_panic(|| {
        let _bounds = (devices().has_slabs() && operators.is_outermost()).then(BeforeOperator::begin);
        if operators.is_outermost() {
            collection::before_operator(operator.is_above_kernels);
        }
        let is_collective = || COLLECTIVES.iter().any(|start| name().to_bytes().starts_with(start));
        let (is_captured, is_offloading) =
            (operators.has(Need::Capture) && is_collective(), operators.has(Need::Offloading));
        let register = |manager: &mut Manager, address| {
            if is_captured && manager.is_capturing() {
                manager.expose(address, Exposure::Registered);
            }
        };
        if is_offloading || is_captured {
            // SAFETY: the call keeps its tensors alive.
            tensors.iter().for_each(|&tensor| unsafe { touch((seam().storage_of)(tensor), register) });
        }
        if is_offloading && operator.is_above_kernels && operator.is_outermost {
            let main = || operands.iter().find_map(|operand| devices().owner_of(operand.storage));
            if operator.has_graph {
                // SAFETY: as above.
                unsafe { offloading::note_tensors(tensors, main()) };
            } else if operator.is_in_function {
                main().and_then(regions::before_forward_operator);
            } else {
                regions::before_backward_operator();
            }
        }
        let large = operands.iter().filter(|operand| is_offloading && operand.bytes >= SMALLEST_STEERED);
        if let Some(managed) = large.clone().find_map(|operand| devices().owner_of(operand.storage)) {
            managed.lock().activations().note_operator(large.map(|operand| operand.storage), operator.is_in_product);
        }
        let Operator { kind, output_bytes, has_graph, is_outermost, is_in_function, .. } = *operator;
        let has_large_operand = || operands.iter().any(|operand| operand.bytes >= SMALLEST_WEIGHT);
        let may_multiply =
            kind == OperatorKind::Product || (kind == OperatorKind::Unknown && has_large_operand() && !is_collective());
        let call = OperatorCall {
            kind,
            operands,
            output_bytes,
            may_multiply,
            has_graph: has_graph || is_in_function,
            may_have_graph: operator.is_in_unseen_function,
        };
        if runtime().note_operator(&call, is_outermost) && is_python_thread() {
            with_the_gil(|py| unless_failed(py, with_memory_users(py, |users| runtime().place_weights(users))));
        }
        if !is_offloading && has_graph && is_outermost && operator.is_above_kernels && !is_in_function {
            offloading::join_pass(exports::are_watched());
            if operators.has(Need::Offloading) {
                // SAFETY: as above.
                unsafe { offloading::note_tensors(tensors, None) };
            }
        }
    });
    // Whoever closed the gate needs the GIL back to open it.
    operators.enter(holds_the_gil);
    // SAFETY: as above.
    operators.has(Need::Offloading)
        && unless_panic(|| unsafe { note_effects(operator, tensors, operands) }) == Some(true)
}

/// Returns whether the operator is recorded.
///
/// # Safety
/// As for `enter`.
unsafe fn note_effects(operator: &Operator, tensors: &[Pointer], operands: &[Operand]) -> bool {
    // SAFETY: passed on to the caller.
    let is_taped = unsafe { operator.taped.as_ref().is_some_and(|taped| recomputation::begin(taped)) };
    for (&tensor, operand) in tensors.iter().zip(operands) {
        if operand.is_written || operator.kind == OperatorKind::Unknown {
            // SAFETY: as above.
            unsafe { before_write((seam().storage_of)(tensor), false, |_, _| {}) };
        }
    }
    is_taped
}

/// # Safety
/// `outputs` must have that many addresses, and not be null.
unsafe extern "C" fn end_taping(recipe: Pointer, draws: u64, outputs: *const Address, count: usize) {
    // SAFETY: passed on to the caller.
    unless_panic(|| unsafe { recomputation::end(recipe, draws, std::slice::from_raw_parts(outputs, count)) });
}

/// # Safety
/// `written` must have that many addresses, unless there are none.
unsafe extern "C" fn leave(written: *const Address, count: usize) {
    for at in 0..count {
        // SAFETY: passed on to the caller.
        let storage = unsafe { *written.add(at) };
        unless_panic(|| runtime().note_write(storage, current_stream));
    }
    runtime().operators().leave();
    unless_panic(seals::release_moved);
}

extern "C" fn wants_gathers() -> bool {
    runtime().operators().has(Need::Offloading)
}

/// A view reads no data, and a storage that has one cannot move. So offloading needs only to restore a dropped one.
extern "C" fn wants_view(storage: Address) -> bool {
    let operators = runtime().operators();
    !operators.has(Need::Offloading)
        || operators.has(Need::Streaming)
        || devices().owner_of(storage).is_some_and(|managed| managed.may_be_dropped(storage))
}

extern "C" fn enter_node(node: NodeKey, keeps_graph: bool) {
    if runtime().operators().has(Need::Offloading) {
        unless_panic(|| offloading::before_node(node, keeps_graph));
    }
}

extern "C" fn stage(operand: Operand, is_once: bool, is_being_written: bool) -> Address {
    unless_panic(|| runtime().stage(operand, is_once, is_being_written, current_stream)).flatten().unwrap_or(0)
}

extern "C" fn unstage(copy: Address) {
    unless_panic(|| runtime().unstage(copy));
}
