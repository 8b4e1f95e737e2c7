package apiv1

// SSHDefaultUser is the SSH user name that stands for the template's own user.
const SSHDefaultUser = "default"
