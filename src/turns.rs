//! A scarce thing that threads take turns at, the most urgent first: the cores, or a GPU.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub struct Turns<Rank> {
    state: Mutex<State<Rank>>,
    changed: Condvar,
    opens: Instant,
}

struct State<Rank> {
    free: usize,
    /// By rank, then by arrival.
    waiting: BTreeSet<(Rank, u64)>,
    arrivals: u64,
}

impl<Rank: Copy + Ord> State<Rank> {
    fn enter(&mut self, rank: Rank) -> (Rank, u64) {
        self.arrivals += 1;
        self.waiting.insert((rank, self.arrivals));
        (rank, self.arrivals)
    }
}

/// Given back when dropped.
pub struct Turn<'a, Rank> {
    turns: &'a Turns<Rank>,
}

/// What we lock stays whole when a thread panics.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<Rank: Copy + Ord> Turns<Rank> {
    pub fn new(count: usize) -> Turns<Rank> {
        Turns::opening_after(Duration::ZERO, count)
    }

    /// Threads that start together ask in any order. With a short `delay`, even the first turns go by rank.
    pub fn opening_after(delay: Duration, count: usize) -> Turns<Rank> {
        Turns {
            state: Mutex::new(State { free: count, waiting: BTreeSet::new(), arrivals: 0 }),
            changed: Condvar::new(),
            opens: Instant::now() + delay,
        }
    }

    /// Waits for a turn. The lowest rank gets the next.
    pub fn take(&self, rank: Rank) -> Turn<'_, Rank> {
        let ticket = lock(&self.state).enter(rank);
        std::thread::sleep(self.opens.saturating_duration_since(Instant::now()));
        let must_wait = |state: &mut State<Rank>| state.free == 0 || state.waiting.first() != Some(&ticket);
        let mut state = self.changed.wait_while(lock(&self.state), must_wait).unwrap_or_else(PoisonError::into_inner);
        state.waiting.remove(&ticket);
        state.free -= 1;
        self.changed.notify_all();
        Turn { turns: self }
    }
}

impl<Rank> Drop for Turn<'_, Rank> {
    fn drop(&mut self) {
        lock(&self.turns.state).free += 1;
        self.turns.changed.notify_all();
    }
}

/// Runs `work` on every item at once, each in a thread of its own, which will mostly wait for a turn.
pub fn each<T: Send, R: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_rank_goes_first_whenever_it_came() {
        let (turns, served) = (&Turns::new(1), &Mutex::new(Vec::new()));
        let held = turns.take(0);
        std::thread::scope(|scope| {
            for (came, rank) in [2, 3, 1, 2].into_iter().enumerate() {
                scope.spawn(move || {
                    let _turn = turns.take(rank);
                    lock(served).push(came);
                });
                while lock(&turns.state).waiting.len() <= came {
                    std::thread::yield_now();
                }
            }
            drop(held);
        });
        assert_eq!(*lock(served), [2, 0, 3, 1]);
    }
}
