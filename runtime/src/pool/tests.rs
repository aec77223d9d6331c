//! Every task runs once, whoever else is calling, and whatever goes wrong.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::*;

#[track_caller]
fn check_each_runs_once(pool: &Pool, count: usize) {
    let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
    pool.for_each(count, 100, |index, scratch| {
        assert_eq!((scratch.len(), scratch.as_ptr().addr() % 64), (100, 0));
        runs[index].fetch_add(1, Relaxed);
    });
    assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
}

#[test]
fn every_task_runs_once() {
    for threads in [1, 2, 5] {
        let pool = Pool::new(threads).unwrap();
        for count in [0, 1, 2, 3, 7, 1000] {
            check_each_runs_once(&pool, count);
        }
    }
}

#[test]
fn bad_sizes_are_refused() {
    for threads in [0, MAX_THREADS + 1] {
        assert!(Pool::new(threads).unwrap_err().to_string().contains("1 to 1024"));
    }
}

#[test]
fn sleeping_workers_wake_and_have_their_own_scratch() {
    let pool = Pool::new(3).unwrap();
    for _ in 0..3 {
        std::thread::sleep(Duration::from_millis(5));
        let all_here = Barrier::new(3);
        pool.for_each(3, 8, |index, scratch| {
            scratch.fill(index as u8);
            all_here.wait();
            assert_eq!(scratch, [index as u8; 8]);
        });
    }
}

#[test]
fn many_callers_share_a_pool() {
    let pool = Pool::new(4).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| (0..200).for_each(|count| check_each_runs_once(&pool, count)));
        }
    });
}

#[test]
fn regions_nest() {
    let pool = Pool::new(3).unwrap();
    pool.for_each(5, 64, |_, scratch| {
        scratch.fill(7);
        pool.for_each(4, 64, |_, inner| inner.fill(9));
        assert_eq!(scratch, [7; 64]);
    });
}

#[test]
fn a_panic_on_any_thread_reaches_the_caller() {
    let pool = Pool::new(2).unwrap();
    for failing in 0..2 {
        let both_here = Barrier::new(2);
        let task = |index, _: &mut [u8]| {
            both_here.wait();
            assert_ne!(index, failing, "planted");
        };
        let panic = catch_unwind(AssertUnwindSafe(|| pool.for_each(2, 0, task))).unwrap_err();
        assert!(panic.downcast_ref::<String>().unwrap().contains("planted"));
        check_each_runs_once(&pool, 10);
    }
}

#[cfg(unix)]
#[test]
fn a_forked_child_can_run() {
    let pool = Pool::new(3).unwrap();
    check_each_runs_once(&pool, 10);
    // SAFETY: the child takes no lock and allocates nothing, and leaves through `_exit`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let sum = AtomicUsize::new(0);
            pool.for_each(10, 64, |index, _| _ = sum.fetch_add(index, Relaxed));
            libc::_exit(sum.into_inner() as i32);
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        assert_eq!(libc::WEXITSTATUS(status), 45);
    }
}
