//! The daemon's Prometheus metrics. They need no key, so they say nothing about any one tenant.

use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub(super) struct Metrics {
    registry: Registry,
    sandboxes: Gauge,
    events: Family<[(&'static str, &'static str); 1], Counter>,
    requests: Family<[(&'static str, String); 2], Counter>,
    running_steps: Gauge,
    step_seconds: Histogram,
}

/// Counts a step as running, until it is dropped.
pub(super) struct Running<'a>(&'a Metrics, Instant);

impl Metrics {
    pub(super) fn new() -> Self {
        let mut all = Self {
            registry: Registry::with_prefix("sandboxd"),
            sandboxes: Gauge::default(),
            events: Family::default(),
            requests: Family::default(),
            running_steps: Gauge::default(),
            step_seconds: Histogram::new(exponential_buckets(0.0001, 4.0, 12)),
        };
        all.registry.register(
            "sandboxes",
            "Sandboxes that are running here",
            all.sandboxes.clone(),
        );
        all.registry.register(
            "sandbox_events",
            "Sandboxes that have started and ended",
            all.events.clone(),
        );
        all.registry.register("requests", "HTTP requests", all.requests.clone());
        all.registry.register(
            "running_steps",
            "Steps and cells that are running",
            all.running_steps.clone(),
        );
        all.registry.register(
            "step_seconds",
            "How long steps and cells took",
            all.step_seconds.clone(),
        );
        all
    }

    pub(super) fn sandbox(&self, event: &'static str) {
        self.events.get_or_create(&[("event", event)]).inc();
    }

    pub(super) fn request(&self, route: &str, status: u16) {
        self.requests
            .get_or_create(&[("route", route.into()), ("status", status.to_string())])
            .inc();
    }

    pub(super) fn step(&self) -> Running<'_> {
        self.running_steps.inc();
        Running(self, Instant::now())
    }

    pub(super) fn render(&self, sandboxes: usize) -> String {
        self.sandboxes.set(sandboxes.try_into().unwrap_or(i64::MAX));
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).ok();
        text
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.running_steps.dec();
        self.0.step_seconds.observe(self.1.elapsed().as_secs_f64());
    }
}
