//! The lock, the barrier and the channel of `sync`.

use std::collections::HashSet;

use gpu_mock::Mock;
use gpu_mock::sync::{Barrier, Mutex, channel};

use crate::next_line;

/// Three threads take a lock, meet, and then report on a channel. Gives the order of both.
fn orders(
    spawn_all: impl FnOnce(&mut dyn Iterator<Item = Box<dyn FnOnce() + Send + '_>>),
) -> String {
    let (log, barrier, (sender, receiver)) =
        (Mutex::new(String::new()), Barrier::new(3), channel());
    let (log_ref, barrier) = (&log, &barrier);
    let threads = ['a', 'b', 'c'].map(|letter| {
        let sender = sender.clone();
        Box::new(move || {
            let mut log = log_ref.lock().unwrap();
            // This lets another thread run, and find the lock held.
            sender.send(None).unwrap();
            log.push(letter);
            drop(log);
            let leads = [(); 2].map(|()| barrier.wait().is_leader());
            assert_eq!(log_ref.lock().unwrap().len(), 3);
            sender.send(Some((letter, leads))).unwrap();
        }) as Box<dyn FnOnce() + Send>
    });
    drop(sender);
    spawn_all(&mut threads.into_iter());
    let (letters, leads): (String, Vec<_>) = receiver.iter().flatten().unzip();
    assert!((0..2).all(|round| leads.iter().filter(|leads| leads[round]).count() == 1));
    log.into_inner().unwrap() + &letters
}

#[test]
fn a_seed_fixes_the_order_of_threads_that_use_them_and_seeds_reach_every_order() {
    let simulated = |seed| {
        let mock = Mock::builder().seed(seed).build();
        orders(|threads| mock.scope(|scope| threads.for_each(|thread| drop(scope.spawn(thread)))))
    };
    let found: Vec<_> = (0..400).map(simulated).collect();
    assert_eq!(found[..100], (0..100).map(simulated).collect::<Vec<_>>());
    assert_eq!(found.iter().collect::<HashSet<_>>().len(), 36);
}

#[test]
fn they_block_threads_that_no_simulator_started() {
    let real = || {
        orders(|threads| {
            std::thread::scope(|scope| threads.for_each(|thread| drop(scope.spawn(thread))))
        })
    };
    assert!((0..20).all(|_| real().len() == 6));
}

#[test]
fn a_receiver_hears_when_the_last_sender_is_gone() {
    Mock::builder().schedules(10).check(|mock| {
        let (sender, receiver) = channel();
        mock.scope(|scope| {
            scope.spawn(move || sender.send(1).unwrap());
            assert_eq!(Vec::from_iter(receiver.iter()), [1]);
        });
        Ok(())
    });
}

#[test]
fn taking_two_locks_in_both_orders_is_a_deadlock_with_its_lines() {
    let line = next_line();
    let both = |first: &Mutex<()>, second: &Mutex<()>| drop((first.lock(), second.lock()));
    let outcome = Mock::builder().try_check(|mock| {
        let (a, b) = (Mutex::new(()), Mutex::new(()));
        mock.scope(|scope| {
            scope.spawn(|| both(&a, &b));
            both(&b, &a);
        });
        Ok(())
    });
    let text = outcome.unwrap_err().to_string();
    let wait = format!("waits at {line} for a mutex that was locked at {line}");
    assert_eq!(text.matches(&wait).count(), 2, "{text}");
    assert!(!text.contains("a replay may differ"), "{text}");
}
