fn main() {
    // A hook's address must be our own function, whoever else defines that name.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    // The helper thread and the fork handler would outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libgpufrac.so");
}
