#include "backend/vulkan/runtime/gpu.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/vulkan/shaders/interface.h"
#include "base/host.h"

enum {
    MOST_DEVICES = 100,
    MOST_FAMILIES = 32,
    LEAST_LANES = 8,
    MOST_LANES = 64,
    SHARED_BYTES = 32 << 10,
    AMPLE_SHARED_BYTES = 48 << 10,
    PREFERRED_ROWS = 4096, /* an expert of 256 then gets 96 rows, most of a tile */
};

#define PORTABILITY_SUBSET "VK_KHR_portability_subset" /* its macro is among the beta headers */

rq_status rq_vk_check(VkResult result, const char *action, rq_error *err)
{
    switch (result) {
    case VK_SUCCESS:
    case VK_INCOMPLETE:
        return RQ_OK;
    case VK_ERROR_OUT_OF_HOST_MEMORY:
        return rq_fail(err, RQ_ERR_MEMORY, "Vulkan could not %s: the host is out of memory",
                       action);
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
        return rq_fail(err, RQ_ERR_MEMORY,
                       "Vulkan could not %s: the GPU is out of memory; close other programs that "
                       "use it, or lower --context or --batch",
                       action);
    case VK_ERROR_DEVICE_LOST:
        return rq_fail(err, RQ_ERR_DEVICE,
                       "Vulkan could not %s: the device was lost. Drivers reset a GPU after a "
                       "fault, or if one job takes seconds; start again, with a smaller --batch",
                       action);
    case VK_ERROR_INCOMPATIBLE_DRIVER:
        return rq_fail(err, RQ_ERR_DEVICE, "Vulkan could not %s: no Vulkan driver is installed",
                       action);
    default:
        return rq_fail(err, RQ_ERR_DEVICE, "Vulkan could not %s: the driver gave VkResult %d",
                       action, result);
    }
}

static rq_status open_loader(rq_vk_gpu *gpu, rq_error *err)
{
#ifdef __APPLE__
    static const char *const NAMES[] = {"libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib"};
#else
    static const char *const NAMES[] = {"libvulkan.so.1"};
#endif
    for (size_t i = 0; i < RQ_COUNT(NAMES) && !gpu->loader; i++)
        gpu->loader = dlopen(NAMES[i], RTLD_NOW | RTLD_LOCAL);
    if (!gpu->loader)
        return rq_fail(err, RQ_ERR_DEVICE, "the Vulkan loader is not installed (%s)", dlerror());
    return RQ_OK;
}

/* Of the device, or before one is chosen, of the loader. */
static bool has_extension(const rq_vk_gpu *gpu, const char *name)
{
    enum { MOST_EXTENSIONS = 1024 };
    uint32_t count = MOST_EXTENSIONS;
    VkExtensionProperties *all = calloc(count, sizeof *all);
    if (!all)
        return false;
    if (gpu->physical)
        gpu->EnumerateDeviceExtensionProperties(gpu->physical, NULL, &count, all);
    else
        ((PFN_vkEnumerateInstanceExtensionProperties)dlsym(
            gpu->loader, "vkEnumerateInstanceExtensionProperties"))(NULL, &count, all);
    bool found = false;
    for (uint32_t i = 0; i < count; i++)
        found |= strcmp(all[i].extensionName, name) == 0;
    free(all);
    return found;
}

static rq_status make_instance(rq_vk_gpu *gpu, rq_error *err)
{
    const PFN_vkGetInstanceProcAddr find =
        (PFN_vkGetInstanceProcAddr)dlsym(gpu->loader, "vkGetInstanceProcAddr");
    /* Without it, the loader hides MoltenVK. */
    const char *const portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
    const bool portable = has_extension(gpu, portability);
    const VkInstanceCreateInfo info = {
        VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
        .flags = portable ? VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR : 0,
        .pApplicationInfo =
            &(VkApplicationInfo){VK_STRUCTURE_TYPE_APPLICATION_INFO, .pApplicationName = "Rorqual",
                                 .apiVersion = VK_API_VERSION_1_3},
        .enabledExtensionCount = portable, .ppEnabledExtensionNames = &portability};
    const PFN_vkCreateInstance create = (PFN_vkCreateInstance)find(NULL, "vkCreateInstance");
    VkInstance instance;
    RQ_TRY(rq_vk_check(create(&info, NULL, &instance), "start", err));
    bool complete = true;
#define FIND(name)                                                                                 \
    gpu->name = (PFN_vk##name)find(instance, "vk" #name);                                          \
    complete &= gpu->name != NULL;
    RQ_VK_FUNCTIONS(FIND)
#undef FIND
    if (!complete)
        return rq_fail(err, RQ_ERR_DEVICE, "the Vulkan loader is older than 1.3");
    gpu->instance = instance;
    return RQ_OK;
}

/* A process has one instance, and keeps it. The loader unloads the drivers with each instance, and
 * NVIDIA's can be loaded only a few dozen times. */
static rq_status share_instance(rq_vk_gpu *out, rq_error *err)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static rq_vk_gpu shared;
    pthread_mutex_lock(&lock);
    rq_status status = open_loader(&shared, err);
    if (status == RQ_OK && !shared.instance)
        status = make_instance(&shared, err);
    *out = shared;
    pthread_mutex_unlock(&lock);
    return status;
}

static rq_status choose_device(rq_vk_gpu *gpu, int number, rq_error *err)
{
    static const VkPhysicalDeviceType ORDER[] = {
        VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
        VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU, VK_PHYSICAL_DEVICE_TYPE_OTHER,
        VK_PHYSICAL_DEVICE_TYPE_CPU};
    VkPhysicalDevice devices[MOST_DEVICES];
    uint32_t count = MOST_DEVICES;
    const VkResult listed = gpu->EnumeratePhysicalDevices(gpu->instance, &count, devices);
    if (listed == VK_ERROR_INITIALIZATION_FAILED || !count)
        return rq_fail(err, RQ_ERR_DEVICE, "no installed Vulkan driver finds a device");
    RQ_TRY(rq_vk_check(listed, "list the devices", err));
    int seen = 0;
    for (size_t rank = 0; rank < RQ_COUNT(ORDER); rank++)
        for (uint32_t i = 0; i < count; i++) {
            VkPhysicalDeviceProperties properties;
            gpu->GetPhysicalDeviceProperties(devices[i], &properties);
            if (properties.deviceType == ORDER[rank] && seen++ == number)
                gpu->physical = devices[i];
        }
    if (!gpu->physical)
        return rq_fail(err, RQ_ERR_DEVICE, "there is no Vulkan device number %d; the last is %d",
                       number, seen - 1);
    return RQ_OK;
}

/* A family that computes, and so also copies. One that cannot draw is best, since its work does not
 * queue behind a display's. */
static bool choose_family(rq_vk_gpu *gpu, const VkPhysicalDeviceLimits *limits)
{
    VkQueueFamilyProperties families[MOST_FAMILIES];
    uint32_t count = MOST_FAMILIES;
    gpu->GetPhysicalDeviceQueueFamilyProperties(gpu->physical, &count, families);
    gpu->family = count;
    for (uint32_t i = count; i-- > 0;) {
        const VkQueueFlags flags = families[i].queueFlags;
        if (flags & VK_QUEUE_COMPUTE_BIT &&
            (gpu->family == count || !(flags & VK_QUEUE_GRAPHICS_BIT)))
            gpu->family = i;
    }
    if (gpu->family == count)
        return false;
    const uint32_t bits = families[gpu->family].timestampValidBits;
    gpu->tick_seconds = bits ? 1e-9 * limits->timestampPeriod : 0;
    gpu->tick_mask = bits ? UINT64_MAX >> (64 - bits) : 0;
    return true;
}

typedef struct {
    VkPhysicalDeviceFeatures2 v10;
    VkPhysicalDeviceVulkan12Features v12;
    VkPhysicalDeviceVulkan13Features v13;
#ifdef RQ_VK_COOPERATIVE
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices; /* linked only where they exist */
#endif
} feature_chain;

static void link_features(feature_chain *out)
{
    *out = (feature_chain){
        .v10 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &out->v12},
        .v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, .pNext = &out->v13},
        .v13 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES}};
}

static int most_threads(const VkPhysicalDeviceLimits *limits)
{
    return (int)RQ_MIN(limits->maxComputeWorkGroupInvocations, limits->maxComputeWorkGroupSize[0]);
}

/* The first thing that the shaders need and the device lacks, or NULL. */
static const char *find_lack(rq_vk_gpu *gpu, const VkPhysicalDeviceLimits *limits,
                             const VkPhysicalDeviceVulkan11Properties *subgroups)
{
    feature_chain has;
    link_features(&has);
    gpu->GetPhysicalDeviceFeatures2(gpu->physical, &has.v10);
    const struct {
        bool met;
        const char *name;
    } needs[] = {
        {choose_family(gpu, limits), "a compute queue"},
        {has.v12.bufferDeviceAddress, "buffer addresses (bufferDeviceAddress)"},
        {has.v10.features.shaderInt64, "64-bit integers (shaderInt64)"},
        {has.v13.computeFullSubgroups, "full subgroups (computeFullSubgroups)"},
        {subgroups->subgroupSupportedOperations & VK_SUBGROUP_FEATURE_ARITHMETIC_BIT,
         "subgroup arithmetic"},
        {subgroups->subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT,
         "subgroup shuffles"},
        {gpu->lanes >= LEAST_LANES && gpu->lanes <= MOST_LANES, "subgroups of 8 to 64 lanes"},
        {limits->maxComputeSharedMemorySize >= SHARED_BYTES, "32 KB of shared memory"},
        {most_threads(limits) >= RQ_VK_THREADS, "workgroups of 256 threads"},
    };
    for (size_t i = 0; i < RQ_COUNT(needs); i++)
        if (!needs[i].met)
            return needs[i].name;
    return NULL;
}

#ifdef RQ_VK_COOPERATIVE
static void link_matrices(feature_chain *chain)
{
    chain->matrices.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR;
    chain->v13.pNext = &chain->matrices;
}

/* The shaders take square ones of 16 or 8, in F16 with F32 sums. */
static int find_matrix_side(const rq_vk_gpu *gpu, const VkPhysicalDeviceLimits *limits)
{
    enum { MOST_SHAPES = 256 };
    if (!has_extension(gpu, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME))
        return 0;
    feature_chain has;
    link_features(&has);
    link_matrices(&has);
    gpu->GetPhysicalDeviceFeatures2(gpu->physical, &has.v10);
    if (!has.matrices.cooperativeMatrix || !has.v12.shaderFloat16 ||
        !has.v12.vulkanMemoryModelDeviceScope ||
        most_threads(limits) < RQ_VK_MATRIX_SUBGROUPS * gpu->lanes)
        return 0;

    VkCooperativeMatrixPropertiesKHR shapes[MOST_SHAPES];
    uint32_t count = MOST_SHAPES, side = 0;
    for (uint32_t i = 0; i < count; i++)
        shapes[i] = (VkCooperativeMatrixPropertiesKHR){
            .sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR};
    const PFN_vkVoidFunction list = gpu->GetInstanceProcAddr(
        gpu->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    ((PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)list)(gpu->physical, &count, shapes);
    for (const VkCooperativeMatrixPropertiesKHR *s = shapes; s < shapes + count; s++)
        if (s->scope == VK_SCOPE_SUBGROUP_KHR && (s->MSize == 16 || s->MSize == 8) &&
            s->NSize == s->MSize && s->KSize == s->MSize &&
            s->AType == VK_COMPONENT_TYPE_FLOAT16_KHR && s->BType == s->AType &&
            s->CType == VK_COMPONENT_TYPE_FLOAT32_KHR && s->ResultType == s->CType)
            side = RQ_MAX(side, s->MSize);
    return (int)side;
}
#endif

/* An integrated GPU's heaps are the host's RAM, unless the firmware has set more aside for it than
 * the system has left. That one is planned for as a card is. */
static void measure_memory(rq_vk_gpu *gpu, VkPhysicalDeviceType type)
{
    const bool budgeted = has_extension(gpu, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 memory = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, .pNext = budgeted ? &budget : NULL};
    gpu->GetPhysicalDeviceMemoryProperties2(gpu->physical, &memory);
    gpu->memory = memory.memoryProperties;

    size_t local = 0, all = 0;
    for (uint32_t i = 0; i < gpu->memory.memoryHeapCount; i++) {
        const VkMemoryHeap heap = gpu->memory.memoryHeaps[i];
        gpu->heap_room[i] =
            budgeted ? budget.heapBudget[i] - RQ_MIN(budget.heapUsage[i], budget.heapBudget[i])
                     : heap.size;
        all += gpu->heap_room[i];
        if (heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
            local = RQ_MAX(local, gpu->heap_room[i]);
    }
    rq_host host;
    rq_host_describe(&host, "");
    const size_t ram = (size_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    gpu->info.unified = type != VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU && local <= ram;
    gpu->info.free_bytes = gpu->info.unified ? RQ_MIN(all, host.free_bytes) : local;
    gpu->info.host_bytes = host.free_bytes;
}

static rq_status examine(rq_vk_gpu *gpu, rq_error *err)
{
    VkPhysicalDeviceVulkan13Properties v13 = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
    VkPhysicalDeviceVulkan12Properties v12 = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES, .pNext = &v13};
    VkPhysicalDeviceVulkan11Properties v11 = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES, .pNext = &v12};
    VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                       .pNext = &v11};
    const VkPhysicalDeviceProperties *v10 = &all.properties;
    gpu->GetPhysicalDeviceProperties(gpu->physical, &all.properties);
    if (v10->apiVersion < VK_API_VERSION_1_3)
        return rq_fail(err, RQ_ERR_DEVICE, "the driver of %s has Vulkan 1.%u, and 1.3 is needed",
                       v10->deviceName, VK_API_VERSION_MINOR(v10->apiVersion));
    gpu->GetPhysicalDeviceProperties2(gpu->physical, &all);
    gpu->ample_shared = v10->limits.maxComputeSharedMemorySize >= AMPLE_SHARED_BYTES;
    gpu->lanes = (int)v11.subgroupSize;
    const char *lack = find_lack(gpu, &v10->limits, &v11);
    if (lack)
        return rq_fail(err, RQ_ERR_DEVICE, "the Vulkan driver of %s lacks %s", v10->deviceName,
                       lack);

    /* Shaders count the bytes within a matrix in 32 bits. */
    gpu->largest_buffer =
        RQ_MIN(RQ_MIN(v11.maxMemoryAllocationSize, v13.maxBufferSize), UINT32_MAX);
    measure_memory(gpu, v10->deviceType);
    const bool software = v10->deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    gpu->integer_dots = v13.integerDotProduct4x8BitPackedSignedAccelerated;
#ifdef RQ_VK_COOPERATIVE
    /* A software driver would take minutes to compile their shaders, and gain nothing. */
    gpu->matrix_side = software ? 0 : find_matrix_side(gpu, &v10->limits);
    const char *matrices = gpu->matrix_side ? "cooperative matrices" : "no cooperative matrices";
#else
    const char *matrices = "built without cooperative matrices";
#endif
    rq_device_info *info = &gpu->info;
    info->preferred_rows = PREFERRED_ROWS;
    snprintf(info->name, sizeof info->name, "%.100s (Vulkan)", v10->deviceName);
    snprintf(info->details, sizeof info->details,
             "Vulkan 1.%u; %.24s %.40s; subgroups of %d; %sinteger dots; %s",
             VK_API_VERSION_MINOR(v10->apiVersion), v12.driverName, v12.driverInfo, gpu->lanes,
             gpu->integer_dots ? "" : "no ", matrices);
    if (software)
        snprintf(info->notice, sizeof info->notice,
                 "%.100s is a software driver, and far slower than --device cpu", v10->deviceName);
    return RQ_OK;
}

rq_status rq_vk_gpu_find(rq_vk_gpu *out, int number, rq_error *err)
{
    RQ_TRY(share_instance(out, err));
    out->info.number = number;
    RQ_TRY(choose_device(out, number, err));
    return examine(out, err);
}

rq_status rq_vk_gpu_start(rq_vk_gpu *gpu, rq_error *err)
{
    feature_chain wanted;
    link_features(&wanted);
    wanted.v10.features.shaderInt64 = VK_TRUE;
    wanted.v12.bufferDeviceAddress = VK_TRUE;
    wanted.v13.computeFullSubgroups = VK_TRUE;
    wanted.v13.shaderIntegerDotProduct = gpu->integer_dots; /* all of Vulkan 1.3 has them */
    const char *extensions[2];
    uint32_t count = 0;
    if (has_extension(gpu, PORTABILITY_SUBSET)) /* it must be enabled wherever it is listed */
        extensions[count++] = PORTABILITY_SUBSET;
#ifdef RQ_VK_COOPERATIVE
    if (gpu->matrix_side) {
        link_matrices(&wanted);
        wanted.matrices.cooperativeMatrix = VK_TRUE;
        wanted.v12.shaderFloat16 = VK_TRUE;
        wanted.v12.vulkanMemoryModel = VK_TRUE;
        wanted.v12.vulkanMemoryModelDeviceScope = VK_TRUE; /* for the other shaders then */
        extensions[count++] = VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME;
    }
#endif
    const VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                           .queueFamilyIndex = gpu->family, .queueCount = 1,
                                           .pQueuePriorities = &(float){1}};
    const VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                     &wanted.v10,
                                     .queueCreateInfoCount = 1,
                                     .pQueueCreateInfos = &queue,
                                     .enabledExtensionCount = count,
                                     .ppEnabledExtensionNames = extensions};
    VkDevice device;
    RQ_TRY(rq_vk_check(gpu->CreateDevice(gpu->physical, &info, NULL, &device), "open the device",
                       err));
    gpu->device = device;
    gpu->GetDeviceQueue(device, gpu->family, 0, &gpu->queue);
    return RQ_OK;
}

void rq_vk_gpu_close(rq_vk_gpu *gpu)
{
    if (gpu->device)
        gpu->DestroyDevice(gpu->device, NULL);
}
