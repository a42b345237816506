//! What must be left of launches that have ended, however they ended.

use super::Rig;

impl Rig {
    /// Nothing is held or awaited, and one more look has removed every file that said otherwise.
    #[track_caller]
    pub fn assert_tidy(&self) {
        let status = self.json("status");
        assert_eq!([&status["leases"], &status["queue"]], [&serde_json::json!([]); 2]);
        assert_eq!(["lease", "draft", "wait", "bell"].map(|kind| self.files(kind)).concat(), [""; 0]);
    }
}
