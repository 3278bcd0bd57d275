# find_package(wireup) gives the targets wireup::wireup and wireup::static.
get_filename_component(_wireup_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(wireup_VERSION @VERSION@)
if(NOT TARGET wireup::wireup)
    add_library(wireup::wireup SHARED IMPORTED)
    set_target_properties(wireup::wireup PROPERTIES
        IMPORTED_LOCATION "${_wireup_prefix}/lib/libwireup.so"
        IMPORTED_NO_SONAME TRUE
        INTERFACE_INCLUDE_DIRECTORIES "${_wireup_prefix}/include")
    add_library(wireup::static STATIC IMPORTED)
    set_target_properties(wireup::static PROPERTIES
        IMPORTED_LOCATION "${_wireup_prefix}/lib/libwireup.a"
        INTERFACE_LINK_LIBRARIES "dl;m;pthread"
        INTERFACE_INCLUDE_DIRECTORIES "${_wireup_prefix}/include")
endif()
