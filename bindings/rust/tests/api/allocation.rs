//! A step allocates nothing on the Rust side. The C tests cover the library's.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use rift::{Optimizer, Options, Parameter};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_step_allocates_nothing() -> rift::Result<()> {
    let (mut w, mut gradient) = ([1.0_f32; 9], [1.0_f32; 9]);
    let at_start = ALLOCATIONS.get();
    let mut optimizer = Optimizer::new([("w", &w)], &Options::adamw())?;
    let once_made = ALLOCATIONS.get();
    assert!(once_made > at_start);

    optimizer.set_learning_rate(0.1)?;
    optimizer.step([Parameter::with_read_only_gradient(&mut w, &gradient)])?;
    optimizer.step([Parameter::new(&mut w, &mut gradient)])?;
    assert_eq!(ALLOCATIONS.get(), once_made);
    Ok(())
}
