//! What one request may see and do.

/// What one request may see and do. The app's callback returns it.
///
/// ```
/// use pgfleet::ui::Access;
///
/// # let (name, is_on_call) = ("kim", true);
/// let access = Access::read_only().allow_actions(is_on_call).user(name);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Access {
    pub(super) may_read: bool,
    pub(super) may_act: bool,
    pub(super) sees_secrets: bool,
    pub(super) user: Option<String>,
}

impl Access {
    /// Every page, with no actions and no secrets.
    pub fn read_only() -> Self {
        Self { may_read: true, ..Self::denied() }
    }

    /// Nothing, whatever else is then allowed. The answer is 403.
    pub fn denied() -> Self {
        Self { may_read: false, may_act: false, sees_secrets: false, user: None }
    }

    /// Whether it may take actions, such as suspending a row, dropping mail or draining a replica.
    pub fn allow_actions(mut self, allow: bool) -> Self {
        self.may_act = allow;
        self
    }

    /// Whether it sees configs, checkpoints and mail bodies, which may hold secrets.
    pub fn show_secrets(mut self, show: bool) -> Self {
        self.sees_secrets = show;
        self
    }

    /// Who it comes from. The log names them with each action.
    pub fn user(mut self, name: impl Into<String>) -> Self {
        self.user = Some(name.into());
        self
    }
}
