module @jit_run attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<2x6x2x8xf16>, %arg1: tensor<2x6x2x8xf16>, %arg2: tensor<2x6x2x8xf16>) -> (tensor<2x6x2x8xf16> {jax.result_info = "result[0]"}, tensor<2x6x2x8xf16> {jax.result_info = "result[1][0]"}, tensor<2x6x2x8xf16> {jax.result_info = "result[1][1]"}, tensor<2x6x2x8xf16> {jax.result_info = "result[1][2]"}) {
    %c = stablehlo.constant dense<[[3, 2], [4, -1]]> : tensor<2x2xi32>
    %c_0 = stablehlo.constant dense<[[0, 3, -1], [0, -1, -1]]> : tensor<2x3xi32>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f16>
    %0 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f16>) -> tensor<0xf16>
    %1 = stablehlo.reshape %c : (tensor<2x2xi32>) -> tensor<4xi32>
    %c_1 = stablehlo.constant dense<0> : tensor<i32>
    %2 = stablehlo.broadcast_in_dim %c_1, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %3 = stablehlo.compare GE, %1, %2, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %4 = call @cumsum(%3) : (tensor<4xi1>) -> tensor<4xi32>
    %c_2 = stablehlo.constant dense<0> : tensor<i32>
    %5 = stablehlo.broadcast_in_dim %c_2, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %c_3 = stablehlo.constant dense<0> : tensor<i32>
    %6 = call @clip(%4, %c_3) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
    %c_4 = stablehlo.constant dense<0> : tensor<i32>
    %7 = stablehlo.broadcast_in_dim %c_4, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %8 = stablehlo.compare LT, %6, %7, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %c_5 = stablehlo.constant dense<4> : tensor<i32>
    %9 = stablehlo.broadcast_in_dim %c_5, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %10 = stablehlo.add %6, %9 : tensor<4xi32>
    %11 = stablehlo.select %8, %10, %6 : tensor<4xi1>, tensor<4xi32>
    %12 = stablehlo.broadcast_in_dim %11, dims = [0] : (tensor<4xi32>) -> tensor<4x1xi32>
    %c_6 = stablehlo.constant dense<1> : tensor<i32>
    %13 = stablehlo.broadcast_in_dim %c_6, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %14 = "stablehlo.scatter"(%5, %12, %13) <{indices_are_sorted = false, scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>, unique_indices = false}> ({
    ^bb0(%arg3: tensor<i32>, %arg4: tensor<i32>):
      %260 = stablehlo.add %arg3, %arg4 : tensor<i32>
      stablehlo.return %260 : tensor<i32>
    }) : (tensor<4xi32>, tensor<4x1xi32>, tensor<4xi32>) -> tensor<4xi32>
    %15 = call @cumsum_1(%14) : (tensor<4xi32>) -> tensor<4xi32>
    %c_7 = stablehlo.constant dense<1> : tensor<i32>
    %16 = call @floor_divide(%15, %c_7) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
    %c_8 = stablehlo.constant dense<4> : tensor<i32>
    %17 = call @remainder(%16, %c_8) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
    %18 = stablehlo.iota dim = 0 : tensor<4xi32>
    %19 = stablehlo.convert %3 : (tensor<4xi1>) -> tensor<4xi32>
    %c_9 = stablehlo.constant dense<0> : tensor<i32>
    %20 = stablehlo.reduce(%19 init: %c_9) applies stablehlo.add across dimensions = [0] : (tensor<4xi32>, tensor<i32>) -> tensor<i32>
    %21 = stablehlo.broadcast_in_dim %20, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %22 = stablehlo.compare GE, %18, %21, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %c_10 = stablehlo.constant dense<4> : tensor<i32>
    %23 = call @_where_3(%22, %c_10, %17) : (tensor<4xi1>, tensor<i32>, tensor<4xi32>) -> tensor<4xi32>
    %24 = call @_take(%1, %23) : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi32>
    %25 = stablehlo.reshape %24 : (tensor<4xi32>) -> tensor<2x2xi32>
    %26 = stablehlo.reshape %c : (tensor<2x2xi32>) -> tensor<4xi32>
    %c_11 = stablehlo.constant dense<0> : tensor<i32>
    %27 = stablehlo.broadcast_in_dim %c_11, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %28 = stablehlo.compare GE, %26, %27, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %29 = call @cumsum(%28) : (tensor<4xi1>) -> tensor<4xi32>
    %c_12 = stablehlo.constant dense<0> : tensor<i32>
    %30 = stablehlo.broadcast_in_dim %c_12, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %c_13 = stablehlo.constant dense<0> : tensor<i32>
    %31 = call @clip(%29, %c_13) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
    %c_14 = stablehlo.constant dense<0> : tensor<i32>
    %32 = stablehlo.broadcast_in_dim %c_14, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %33 = stablehlo.compare LT, %31, %32, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %c_15 = stablehlo.constant dense<4> : tensor<i32>
    %34 = stablehlo.broadcast_in_dim %c_15, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %35 = stablehlo.add %31, %34 : tensor<4xi32>
    %36 = stablehlo.select %33, %35, %31 : tensor<4xi1>, tensor<4xi32>
    %37 = stablehlo.broadcast_in_dim %36, dims = [0] : (tensor<4xi32>) -> tensor<4x1xi32>
    %c_16 = stablehlo.constant dense<1> : tensor<i32>
    %38 = stablehlo.broadcast_in_dim %c_16, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %39 = "stablehlo.scatter"(%30, %37, %38) <{indices_are_sorted = false, scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>, unique_indices = false}> ({
    ^bb0(%arg3: tensor<i32>, %arg4: tensor<i32>):
      %260 = stablehlo.add %arg3, %arg4 : tensor<i32>
      stablehlo.return %260 : tensor<i32>
    }) : (tensor<4xi32>, tensor<4x1xi32>, tensor<4xi32>) -> tensor<4xi32>
    %40 = call @cumsum_1(%39) : (tensor<4xi32>) -> tensor<4xi32>
    %c_17 = stablehlo.constant dense<1> : tensor<i32>
    %41 = call @floor_divide(%40, %c_17) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
    %c_18 = stablehlo.constant dense<4> : tensor<i32>
    %42 = call @remainder(%41, %c_18) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
    %43 = stablehlo.iota dim = 0 : tensor<4xi32>
    %44 = stablehlo.convert %28 : (tensor<4xi1>) -> tensor<4xi32>
    %c_19 = stablehlo.constant dense<0> : tensor<i32>
    %45 = stablehlo.reduce(%44 init: %c_19) applies stablehlo.add across dimensions = [0] : (tensor<4xi32>, tensor<i32>) -> tensor<i32>
    %46 = stablehlo.broadcast_in_dim %45, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %47 = stablehlo.compare GE, %43, %46, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %c_20 = stablehlo.constant dense<4> : tensor<i32>
    %48 = call @_where_3(%47, %c_20, %42) : (tensor<4xi1>, tensor<i32>, tensor<4xi32>) -> tensor<4xi32>
    %49 = call @_take(%26, %48) : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi32>
    %50 = stablehlo.reshape %49 : (tensor<4xi32>) -> tensor<2x2xi32>
    %c_21 = stablehlo.constant dense<0> : tensor<i32>
    %51 = stablehlo.broadcast_in_dim %c_21, dims = [] : (tensor<i32>) -> tensor<2x3xi32>
    %52 = stablehlo.compare GE, %c_0, %51, SIGNED : (tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi1>
    %53 = stablehlo.iota dim = 0 : tensor<2xi32>
    %c_22 = stablehlo.constant dense<6> : tensor<i32>
    %54 = stablehlo.broadcast_in_dim %c_22, dims = [] : (tensor<i32>) -> tensor<2xi32>
    %55 = stablehlo.multiply %53, %54 : tensor<2xi32>
    %56 = stablehlo.broadcast_in_dim %55, dims = [0] : (tensor<2xi32>) -> tensor<2x1xi32>
    %57 = stablehlo.broadcast_in_dim %56, dims = [0, 1] : (tensor<2x1xi32>) -> tensor<2x3xi32>
    %58 = stablehlo.add %c_0, %57 : tensor<2x3xi32>
    %59 = call @_where_4(%52, %58, %c_0) : (tensor<2x3xi1>, tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi32>
    %c_23 = stablehlo.constant dense<0> : tensor<i32>
    %60 = stablehlo.broadcast_in_dim %c_23, dims = [] : (tensor<i32>) -> tensor<2x3xi32>
    %61 = stablehlo.compare GE, %c_0, %60, SIGNED : (tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi1>
    %62 = stablehlo.iota dim = 0 : tensor<2xi32>
    %c_24 = stablehlo.constant dense<6> : tensor<i32>
    %63 = stablehlo.broadcast_in_dim %c_24, dims = [] : (tensor<i32>) -> tensor<2xi32>
    %64 = stablehlo.multiply %62, %63 : tensor<2xi32>
    %65 = stablehlo.broadcast_in_dim %64, dims = [0] : (tensor<2xi32>) -> tensor<2x1xi32>
    %66 = stablehlo.broadcast_in_dim %65, dims = [0, 1] : (tensor<2x1xi32>) -> tensor<2x3xi32>
    %67 = stablehlo.add %c_0, %66 : tensor<2x3xi32>
    %68 = call @_where_4(%61, %67, %c_0) : (tensor<2x3xi1>, tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi32>
    %69 = stablehlo.reshape %59 : (tensor<2x3xi32>) -> tensor<6xi32>
    %c_25 = stablehlo.constant dense<0> : tensor<i32>
    %70 = stablehlo.broadcast_in_dim %c_25, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %71 = stablehlo.compare GE, %69, %70, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %72 = call @cumsum_5(%71) : (tensor<6xi1>) -> tensor<6xi32>
    %c_26 = stablehlo.constant dense<0> : tensor<i32>
    %73 = stablehlo.broadcast_in_dim %c_26, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %c_27 = stablehlo.constant dense<0> : tensor<i32>
    %74 = call @clip_7(%72, %c_27) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %c_28 = stablehlo.constant dense<0> : tensor<i32>
    %75 = stablehlo.broadcast_in_dim %c_28, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %76 = stablehlo.compare LT, %74, %75, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %c_29 = stablehlo.constant dense<6> : tensor<i32>
    %77 = stablehlo.broadcast_in_dim %c_29, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %78 = stablehlo.add %74, %77 : tensor<6xi32>
    %79 = stablehlo.select %76, %78, %74 : tensor<6xi1>, tensor<6xi32>
    %80 = stablehlo.broadcast_in_dim %79, dims = [0] : (tensor<6xi32>) -> tensor<6x1xi32>
    %c_30 = stablehlo.constant dense<1> : tensor<i32>
    %81 = stablehlo.broadcast_in_dim %c_30, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %82 = "stablehlo.scatter"(%73, %80, %81) <{indices_are_sorted = false, scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>, unique_indices = false}> ({
    ^bb0(%arg3: tensor<i32>, %arg4: tensor<i32>):
      %260 = stablehlo.add %arg3, %arg4 : tensor<i32>
      stablehlo.return %260 : tensor<i32>
    }) : (tensor<6xi32>, tensor<6x1xi32>, tensor<6xi32>) -> tensor<6xi32>
    %83 = call @cumsum_8(%82) : (tensor<6xi32>) -> tensor<6xi32>
    %c_31 = stablehlo.constant dense<1> : tensor<i32>
    %84 = call @floor_divide_9(%83, %c_31) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %c_32 = stablehlo.constant dense<6> : tensor<i32>
    %85 = call @remainder_11(%84, %c_32) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %86 = stablehlo.iota dim = 0 : tensor<6xi32>
    %87 = stablehlo.convert %71 : (tensor<6xi1>) -> tensor<6xi32>
    %c_33 = stablehlo.constant dense<0> : tensor<i32>
    %88 = stablehlo.reduce(%87 init: %c_33) applies stablehlo.add across dimensions = [0] : (tensor<6xi32>, tensor<i32>) -> tensor<i32>
    %89 = stablehlo.broadcast_in_dim %88, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %90 = stablehlo.compare GE, %86, %89, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %c_34 = stablehlo.constant dense<6> : tensor<i32>
    %91 = call @_where_12(%90, %c_34, %85) : (tensor<6xi1>, tensor<i32>, tensor<6xi32>) -> tensor<6xi32>
    %92 = call @_take_13(%69, %91) : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi32>
    %93 = stablehlo.reshape %92 : (tensor<6xi32>) -> tensor<2x3xi32>
    %94 = stablehlo.reshape %68 : (tensor<2x3xi32>) -> tensor<6xi32>
    %c_35 = stablehlo.constant dense<0> : tensor<i32>
    %95 = stablehlo.broadcast_in_dim %c_35, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %96 = stablehlo.compare GE, %94, %95, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %97 = call @cumsum_5(%96) : (tensor<6xi1>) -> tensor<6xi32>
    %c_36 = stablehlo.constant dense<0> : tensor<i32>
    %98 = stablehlo.broadcast_in_dim %c_36, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %c_37 = stablehlo.constant dense<0> : tensor<i32>
    %99 = call @clip_7(%97, %c_37) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %c_38 = stablehlo.constant dense<0> : tensor<i32>
    %100 = stablehlo.broadcast_in_dim %c_38, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %101 = stablehlo.compare LT, %99, %100, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %c_39 = stablehlo.constant dense<6> : tensor<i32>
    %102 = stablehlo.broadcast_in_dim %c_39, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %103 = stablehlo.add %99, %102 : tensor<6xi32>
    %104 = stablehlo.select %101, %103, %99 : tensor<6xi1>, tensor<6xi32>
    %105 = stablehlo.broadcast_in_dim %104, dims = [0] : (tensor<6xi32>) -> tensor<6x1xi32>
    %c_40 = stablehlo.constant dense<1> : tensor<i32>
    %106 = stablehlo.broadcast_in_dim %c_40, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %107 = "stablehlo.scatter"(%98, %105, %106) <{indices_are_sorted = false, scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>, unique_indices = false}> ({
    ^bb0(%arg3: tensor<i32>, %arg4: tensor<i32>):
      %260 = stablehlo.add %arg3, %arg4 : tensor<i32>
      stablehlo.return %260 : tensor<i32>
    }) : (tensor<6xi32>, tensor<6x1xi32>, tensor<6xi32>) -> tensor<6xi32>
    %108 = call @cumsum_8(%107) : (tensor<6xi32>) -> tensor<6xi32>
    %c_41 = stablehlo.constant dense<1> : tensor<i32>
    %109 = call @floor_divide_9(%108, %c_41) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %c_42 = stablehlo.constant dense<6> : tensor<i32>
    %110 = call @remainder_11(%109, %c_42) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %111 = stablehlo.iota dim = 0 : tensor<6xi32>
    %112 = stablehlo.convert %96 : (tensor<6xi1>) -> tensor<6xi32>
    %c_43 = stablehlo.constant dense<0> : tensor<i32>
    %113 = stablehlo.reduce(%112 init: %c_43) applies stablehlo.add across dimensions = [0] : (tensor<6xi32>, tensor<i32>) -> tensor<i32>
    %114 = stablehlo.broadcast_in_dim %113, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %115 = stablehlo.compare GE, %111, %114, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %c_44 = stablehlo.constant dense<6> : tensor<i32>
    %116 = call @_where_12(%115, %c_44, %110) : (tensor<6xi1>, tensor<i32>, tensor<6xi32>) -> tensor<6xi32>
    %117 = call @_take_13(%94, %116) : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi32>
    %118 = stablehlo.reshape %117 : (tensor<6xi32>) -> tensor<2x3xi32>
    %c_45 = stablehlo.constant dense<2> : tensor<i32>
    %119 = stablehlo.broadcast_in_dim %c_45, dims = [] : (tensor<i32>) -> tensor<2x3xi32>
    %120 = stablehlo.multiply %93, %119 : tensor<2x3xi32>
    %c_46 = stablehlo.constant dense<8> : tensor<i32>
    %121 = stablehlo.broadcast_in_dim %c_46, dims = [] : (tensor<i32>) -> tensor<2x3xi32>
    %122 = stablehlo.multiply %120, %121 : tensor<2x3xi32>
    %c_47 = stablehlo.constant dense<2> : tensor<i32>
    %123 = stablehlo.broadcast_in_dim %c_47, dims = [] : (tensor<i32>) -> tensor<2x3xi32>
    %124 = stablehlo.multiply %118, %123 : tensor<2x3xi32>
    %c_48 = stablehlo.constant dense<8> : tensor<i32>
    %125 = stablehlo.broadcast_in_dim %c_48, dims = [] : (tensor<i32>) -> tensor<2x3xi32>
    %126 = stablehlo.multiply %124, %125 : tensor<2x3xi32>
    %127:3 = stablehlo.custom_call @__cudnn$fmhaSoftmax(%arg0, %arg1, %arg2, %25, %50, %122, %126) {api_version = 2 : i32, backend_config = "{\22operation_queue_id\22: \220\22, \22cudnn_fmha_backend_config\22: {\22algorithm\22: {\22algo_id\22: \220\22, \22math_type\22: \22TENSOR_OP_MATH\22, \22tuning_knobs\22: {\2217\22: \221\22, \2224\22: \220\22}, \22is_cudnn_frontend\22: true, \22workspace_size\22: \220\22}, \22fmha_scale\22: 1.0, \22intermediate_tensor_shape\22: {\22element_type\22: \22F16\22, \22dimensions\22: [\222\22, \222\22, \226\22, \226\22], \22tuple_shapes\22: [], \22layout\22: {\22dim_level_types\22: [], \22dim_unique\22: [], \22dim_ordered\22: [], \22minor_to_major\22: [\223\22, \222\22, \221\22, \220\22], \22tiles\22: [], \22element_size_in_bits\22: \220\22, \22memory_space\22: \220\22, \22index_primitive_type\22: \22PRIMITIVE_TYPE_INVALID\22, \22pointer_primitive_type\22: \22PRIMITIVE_TYPE_INVALID\22, \22dynamic_shape_metadata_prefix_bytes\22: \220\22}, \22is_dynamic_dimension\22: [false, false, false, false]}, \22is_flash_attention\22: true, \22mask_type\22: \22NO_MASK\22, \22bmm1_dot_dimension_numbers\22: {\22lhs_contracting_dimensions\22: [\223\22], \22rhs_contracting_dimensions\22: [\223\22], \22lhs_batch_dimensions\22: [\220\22, \222\22], \22rhs_batch_dimensions\22: [\220\22, \222\22]}, \22bmm2_dot_dimension_numbers\22: {\22lhs_contracting_dimensions\22: [\223\22], \22rhs_contracting_dimensions\22: [\221\22], \22lhs_batch_dimensions\22: [\220\22, \221\22], \22rhs_batch_dimensions\22: [\220\22, \222\22]}, \22dropout_rate\22: 0.0, \22seed\22: 42, \22sliding_window_length\22: 0, \22max_seg_per_batch\22: 2, \22is_paged_attention\22: false}}", operand_layouts = [dense<[3, 2, 1, 0]> : tensor<4xindex>, dense<[3, 2, 1, 0]> : tensor<4xindex>, dense<[3, 2, 1, 0]> : tensor<4xindex>, dense<[1, 0]> : tensor<2xindex>, dense<[1, 0]> : tensor<2xindex>, dense<[1, 0]> : tensor<2xindex>, dense<[1, 0]> : tensor<2xindex>], result_layouts = [dense<[3, 1, 2, 0]> : tensor<4xindex>, dense<[2, 1, 0]> : tensor<3xindex>, dense<0> : tensor<1xindex>]} : (tensor<2x6x2x8xf16>, tensor<2x6x2x8xf16>, tensor<2x6x2x8xf16>, tensor<2x2xi32>, tensor<2x2xi32>, tensor<2x3xi32>, tensor<2x3xi32>) -> (tensor<2x2x6x8xf16>, tensor<4x2x6xf32>, tensor<0xui8>)
    %128 = stablehlo.transpose %127#0, dims = [0, 2, 1, 3] : (tensor<2x2x6x8xf16>) -> tensor<2x6x2x8xf16>
    %129 = stablehlo.cosine %128 : tensor<2x6x2x8xf16>
    %130 = stablehlo.reshape %c : (tensor<2x2xi32>) -> tensor<4xi32>
    %c_49 = stablehlo.constant dense<0> : tensor<i32>
    %131 = stablehlo.broadcast_in_dim %c_49, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %132 = stablehlo.compare GE, %130, %131, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %133 = call @cumsum(%132) : (tensor<4xi1>) -> tensor<4xi32>
    %c_50 = stablehlo.constant dense<0> : tensor<i32>
    %134 = stablehlo.broadcast_in_dim %c_50, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %c_51 = stablehlo.constant dense<0> : tensor<i32>
    %135 = call @clip(%133, %c_51) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
    %c_52 = stablehlo.constant dense<0> : tensor<i32>
    %136 = stablehlo.broadcast_in_dim %c_52, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %137 = stablehlo.compare LT, %135, %136, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %c_53 = stablehlo.constant dense<4> : tensor<i32>
    %138 = stablehlo.broadcast_in_dim %c_53, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %139 = stablehlo.add %135, %138 : tensor<4xi32>
    %140 = stablehlo.select %137, %139, %135 : tensor<4xi1>, tensor<4xi32>
    %141 = stablehlo.broadcast_in_dim %140, dims = [0] : (tensor<4xi32>) -> tensor<4x1xi32>
    %c_54 = stablehlo.constant dense<1> : tensor<i32>
    %142 = stablehlo.broadcast_in_dim %c_54, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %143 = "stablehlo.scatter"(%134, %141, %142) <{indices_are_sorted = false, scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>, unique_indices = false}> ({
    ^bb0(%arg3: tensor<i32>, %arg4: tensor<i32>):
      %260 = stablehlo.add %arg3, %arg4 : tensor<i32>
      stablehlo.return %260 : tensor<i32>
    }) : (tensor<4xi32>, tensor<4x1xi32>, tensor<4xi32>) -> tensor<4xi32>
    %144 = call @cumsum_1(%143) : (tensor<4xi32>) -> tensor<4xi32>
    %c_55 = stablehlo.constant dense<1> : tensor<i32>
    %145 = call @floor_divide(%144, %c_55) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
    %c_56 = stablehlo.constant dense<4> : tensor<i32>
    %146 = call @remainder(%145, %c_56) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
    %147 = stablehlo.iota dim = 0 : tensor<4xi32>
    %148 = stablehlo.convert %132 : (tensor<4xi1>) -> tensor<4xi32>
    %c_57 = stablehlo.constant dense<0> : tensor<i32>
    %149 = stablehlo.reduce(%148 init: %c_57) applies stablehlo.add across dimensions = [0] : (tensor<4xi32>, tensor<i32>) -> tensor<i32>
    %150 = stablehlo.broadcast_in_dim %149, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %151 = stablehlo.compare GE, %147, %150, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %c_58 = stablehlo.constant dense<4> : tensor<i32>
    %152 = call @_where_3(%151, %c_58, %146) : (tensor<4xi1>, tensor<i32>, tensor<4xi32>) -> tensor<4xi32>
    %153 = call @_take(%130, %152) : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi32>
    %154 = stablehlo.reshape %153 : (tensor<4xi32>) -> tensor<2x2xi32>
    %155 = stablehlo.reshape %c : (tensor<2x2xi32>) -> tensor<4xi32>
    %c_59 = stablehlo.constant dense<0> : tensor<i32>
    %156 = stablehlo.broadcast_in_dim %c_59, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %157 = stablehlo.compare GE, %155, %156, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %158 = call @cumsum(%157) : (tensor<4xi1>) -> tensor<4xi32>
    %c_60 = stablehlo.constant dense<0> : tensor<i32>
    %159 = stablehlo.broadcast_in_dim %c_60, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %c_61 = stablehlo.constant dense<0> : tensor<i32>
    %160 = call @clip(%158, %c_61) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
    %c_62 = stablehlo.constant dense<0> : tensor<i32>
    %161 = stablehlo.broadcast_in_dim %c_62, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %162 = stablehlo.compare LT, %160, %161, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %c_63 = stablehlo.constant dense<4> : tensor<i32>
    %163 = stablehlo.broadcast_in_dim %c_63, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %164 = stablehlo.add %160, %163 : tensor<4xi32>
    %165 = stablehlo.select %162, %164, %160 : tensor<4xi1>, tensor<4xi32>
    %166 = stablehlo.broadcast_in_dim %165, dims = [0] : (tensor<4xi32>) -> tensor<4x1xi32>
    %c_64 = stablehlo.constant dense<1> : tensor<i32>
    %167 = stablehlo.broadcast_in_dim %c_64, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %168 = "stablehlo.scatter"(%159, %166, %167) <{indices_are_sorted = false, scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>, unique_indices = false}> ({
    ^bb0(%arg3: tensor<i32>, %arg4: tensor<i32>):
      %260 = stablehlo.add %arg3, %arg4 : tensor<i32>
      stablehlo.return %260 : tensor<i32>
    }) : (tensor<4xi32>, tensor<4x1xi32>, tensor<4xi32>) -> tensor<4xi32>
    %169 = call @cumsum_1(%168) : (tensor<4xi32>) -> tensor<4xi32>
    %c_65 = stablehlo.constant dense<1> : tensor<i32>
    %170 = call @floor_divide(%169, %c_65) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
    %c_66 = stablehlo.constant dense<4> : tensor<i32>
    %171 = call @remainder(%170, %c_66) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
    %172 = stablehlo.iota dim = 0 : tensor<4xi32>
    %173 = stablehlo.convert %157 : (tensor<4xi1>) -> tensor<4xi32>
    %c_67 = stablehlo.constant dense<0> : tensor<i32>
    %174 = stablehlo.reduce(%173 init: %c_67) applies stablehlo.add across dimensions = [0] : (tensor<4xi32>, tensor<i32>) -> tensor<i32>
    %175 = stablehlo.broadcast_in_dim %174, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %176 = stablehlo.compare GE, %172, %175, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %c_68 = stablehlo.constant dense<4> : tensor<i32>
    %177 = call @_where_3(%176, %c_68, %171) : (tensor<4xi1>, tensor<i32>, tensor<4xi32>) -> tensor<4xi32>
    %178 = call @_take(%155, %177) : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi32>
    %179 = stablehlo.reshape %178 : (tensor<4xi32>) -> tensor<2x2xi32>
    %c_69 = stablehlo.constant dense<0> : tensor<i32>
    %180 = stablehlo.broadcast_in_dim %c_69, dims = [] : (tensor<i32>) -> tensor<2x3xi32>
    %181 = stablehlo.compare GE, %c_0, %180, SIGNED : (tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi1>
    %182 = stablehlo.iota dim = 0 : tensor<2xi32>
    %c_70 = stablehlo.constant dense<6> : tensor<i32>
    %183 = stablehlo.broadcast_in_dim %c_70, dims = [] : (tensor<i32>) -> tensor<2xi32>
    %184 = stablehlo.multiply %182, %183 : tensor<2xi32>
    %185 = stablehlo.broadcast_in_dim %184, dims = [0] : (tensor<2xi32>) -> tensor<2x1xi32>
    %186 = stablehlo.broadcast_in_dim %185, dims = [0, 1] : (tensor<2x1xi32>) -> tensor<2x3xi32>
    %187 = stablehlo.add %c_0, %186 : tensor<2x3xi32>
    %188 = call @_where_4(%181, %187, %c_0) : (tensor<2x3xi1>, tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi32>
    %c_71 = stablehlo.constant dense<0> : tensor<i32>
    %189 = stablehlo.broadcast_in_dim %c_71, dims = [] : (tensor<i32>) -> tensor<2x3xi32>
    %190 = stablehlo.compare GE, %c_0, %189, SIGNED : (tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi1>
    %191 = stablehlo.iota dim = 0 : tensor<2xi32>
    %c_72 = stablehlo.constant dense<6> : tensor<i32>
    %192 = stablehlo.broadcast_in_dim %c_72, dims = [] : (tensor<i32>) -> tensor<2xi32>
    %193 = stablehlo.multiply %191, %192 : tensor<2xi32>
    %194 = stablehlo.broadcast_in_dim %193, dims = [0] : (tensor<2xi32>) -> tensor<2x1xi32>
    %195 = stablehlo.broadcast_in_dim %194, dims = [0, 1] : (tensor<2x1xi32>) -> tensor<2x3xi32>
    %196 = stablehlo.add %c_0, %195 : tensor<2x3xi32>
    %197 = call @_where_4(%190, %196, %c_0) : (tensor<2x3xi1>, tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi32>
    %198 = stablehlo.reshape %188 : (tensor<2x3xi32>) -> tensor<6xi32>
    %c_73 = stablehlo.constant dense<0> : tensor<i32>
    %199 = stablehlo.broadcast_in_dim %c_73, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %200 = stablehlo.compare GE, %198, %199, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %201 = call @cumsum_5(%200) : (tensor<6xi1>) -> tensor<6xi32>
    %c_74 = stablehlo.constant dense<0> : tensor<i32>
    %202 = stablehlo.broadcast_in_dim %c_74, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %c_75 = stablehlo.constant dense<0> : tensor<i32>
    %203 = call @clip_7(%201, %c_75) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %c_76 = stablehlo.constant dense<0> : tensor<i32>
    %204 = stablehlo.broadcast_in_dim %c_76, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %205 = stablehlo.compare LT, %203, %204, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %c_77 = stablehlo.constant dense<6> : tensor<i32>
    %206 = stablehlo.broadcast_in_dim %c_77, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %207 = stablehlo.add %203, %206 : tensor<6xi32>
    %208 = stablehlo.select %205, %207, %203 : tensor<6xi1>, tensor<6xi32>
    %209 = stablehlo.broadcast_in_dim %208, dims = [0] : (tensor<6xi32>) -> tensor<6x1xi32>
    %c_78 = stablehlo.constant dense<1> : tensor<i32>
    %210 = stablehlo.broadcast_in_dim %c_78, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %211 = "stablehlo.scatter"(%202, %209, %210) <{indices_are_sorted = false, scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>, unique_indices = false}> ({
    ^bb0(%arg3: tensor<i32>, %arg4: tensor<i32>):
      %260 = stablehlo.add %arg3, %arg4 : tensor<i32>
      stablehlo.return %260 : tensor<i32>
    }) : (tensor<6xi32>, tensor<6x1xi32>, tensor<6xi32>) -> tensor<6xi32>
    %212 = call @cumsum_8(%211) : (tensor<6xi32>) -> tensor<6xi32>
    %c_79 = stablehlo.constant dense<1> : tensor<i32>
    %213 = call @floor_divide_9(%212, %c_79) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %c_80 = stablehlo.constant dense<6> : tensor<i32>
    %214 = call @remainder_11(%213, %c_80) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %215 = stablehlo.iota dim = 0 : tensor<6xi32>
    %216 = stablehlo.convert %200 : (tensor<6xi1>) -> tensor<6xi32>
    %c_81 = stablehlo.constant dense<0> : tensor<i32>
    %217 = stablehlo.reduce(%216 init: %c_81) applies stablehlo.add across dimensions = [0] : (tensor<6xi32>, tensor<i32>) -> tensor<i32>
    %218 = stablehlo.broadcast_in_dim %217, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %219 = stablehlo.compare GE, %215, %218, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %c_82 = stablehlo.constant dense<6> : tensor<i32>
    %220 = call @_where_12(%219, %c_82, %214) : (tensor<6xi1>, tensor<i32>, tensor<6xi32>) -> tensor<6xi32>
    %221 = call @_take_13(%198, %220) : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi32>
    %222 = stablehlo.reshape %221 : (tensor<6xi32>) -> tensor<2x3xi32>
    %223 = stablehlo.reshape %197 : (tensor<2x3xi32>) -> tensor<6xi32>
    %c_83 = stablehlo.constant dense<0> : tensor<i32>
    %224 = stablehlo.broadcast_in_dim %c_83, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %225 = stablehlo.compare GE, %223, %224, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %226 = call @cumsum_5(%225) : (tensor<6xi1>) -> tensor<6xi32>
    %c_84 = stablehlo.constant dense<0> : tensor<i32>
    %227 = stablehlo.broadcast_in_dim %c_84, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %c_85 = stablehlo.constant dense<0> : tensor<i32>
    %228 = call @clip_7(%226, %c_85) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %c_86 = stablehlo.constant dense<0> : tensor<i32>
    %229 = stablehlo.broadcast_in_dim %c_86, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %230 = stablehlo.compare LT, %228, %229, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %c_87 = stablehlo.constant dense<6> : tensor<i32>
    %231 = stablehlo.broadcast_in_dim %c_87, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %232 = stablehlo.add %228, %231 : tensor<6xi32>
    %233 = stablehlo.select %230, %232, %228 : tensor<6xi1>, tensor<6xi32>
    %234 = stablehlo.broadcast_in_dim %233, dims = [0] : (tensor<6xi32>) -> tensor<6x1xi32>
    %c_88 = stablehlo.constant dense<1> : tensor<i32>
    %235 = stablehlo.broadcast_in_dim %c_88, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %236 = "stablehlo.scatter"(%227, %234, %235) <{indices_are_sorted = false, scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>, unique_indices = false}> ({
    ^bb0(%arg3: tensor<i32>, %arg4: tensor<i32>):
      %260 = stablehlo.add %arg3, %arg4 : tensor<i32>
      stablehlo.return %260 : tensor<i32>
    }) : (tensor<6xi32>, tensor<6x1xi32>, tensor<6xi32>) -> tensor<6xi32>
    %237 = call @cumsum_8(%236) : (tensor<6xi32>) -> tensor<6xi32>
    %c_89 = stablehlo.constant dense<1> : tensor<i32>
    %238 = call @floor_divide_9(%237, %c_89) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %c_90 = stablehlo.constant dense<6> : tensor<i32>
    %239 = call @remainder_11(%238, %c_90) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %240 = stablehlo.iota dim = 0 : tensor<6xi32>
    %241 = stablehlo.convert %225 : (tensor<6xi1>) -> tensor<6xi32>
    %c_91 = stablehlo.constant dense<0> : tensor<i32>
    %242 = stablehlo.reduce(%241 init: %c_91) applies stablehlo.add across dimensions = [0] : (tensor<6xi32>, tensor<i32>) -> tensor<i32>
    %243 = stablehlo.broadcast_in_dim %242, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %244 = stablehlo.compare GE, %240, %243, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %c_92 = stablehlo.constant dense<6> : tensor<i32>
    %245 = call @_where_12(%244, %c_92, %239) : (tensor<6xi1>, tensor<i32>, tensor<6xi32>) -> tensor<6xi32>
    %246 = call @_take_13(%223, %245) : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi32>
    %247 = stablehlo.reshape %246 : (tensor<6xi32>) -> tensor<2x3xi32>
    %c_93 = stablehlo.constant dense<2> : tensor<i32>
    %248 = stablehlo.broadcast_in_dim %c_93, dims = [] : (tensor<i32>) -> tensor<2x3xi32>
    %249 = stablehlo.multiply %222, %248 : tensor<2x3xi32>
    %c_94 = stablehlo.constant dense<8> : tensor<i32>
    %250 = stablehlo.broadcast_in_dim %c_94, dims = [] : (tensor<i32>) -> tensor<2x3xi32>
    %251 = stablehlo.multiply %249, %250 : tensor<2x3xi32>
    %c_95 = stablehlo.constant dense<2> : tensor<i32>
    %252 = stablehlo.broadcast_in_dim %c_95, dims = [] : (tensor<i32>) -> tensor<2x3xi32>
    %253 = stablehlo.multiply %247, %252 : tensor<2x3xi32>
    %c_96 = stablehlo.constant dense<8> : tensor<i32>
    %254 = stablehlo.broadcast_in_dim %c_96, dims = [] : (tensor<i32>) -> tensor<2x3xi32>
    %255 = stablehlo.multiply %253, %254 : tensor<2x3xi32>
    %256:4 = stablehlo.custom_call @__cudnn$fmhaSoftmaxBackward(%arg0, %arg1, %arg2, %127#1, %129, %128, %154, %179, %251, %255) {api_version = 2 : i32, backend_config = "{\22operation_queue_id\22: \220\22, \22cudnn_fmha_backend_config\22: {\22algorithm\22: {\22algo_id\22: \220\22, \22math_type\22: \22TENSOR_OP_MATH\22, \22tuning_knobs\22: {\2217\22: \221\22, \2224\22: \220\22}, \22is_cudnn_frontend\22: true, \22workspace_size\22: \220\22}, \22fmha_scale\22: 1.0, \22intermediate_tensor_shape\22: {\22element_type\22: \22F16\22, \22dimensions\22: [\222\22, \222\22, \226\22, \226\22], \22tuple_shapes\22: [], \22layout\22: {\22dim_level_types\22: [], \22dim_unique\22: [], \22dim_ordered\22: [], \22minor_to_major\22: [\223\22, \222\22, \221\22, \220\22], \22tiles\22: [], \22element_size_in_bits\22: \220\22, \22memory_space\22: \220\22, \22index_primitive_type\22: \22PRIMITIVE_TYPE_INVALID\22, \22pointer_primitive_type\22: \22PRIMITIVE_TYPE_INVALID\22, \22dynamic_shape_metadata_prefix_bytes\22: \220\22}, \22is_dynamic_dimension\22: [false, false, false, false]}, \22is_flash_attention\22: true, \22mask_type\22: \22NO_MASK\22, \22bmm1_grad_gemm1_dot_dimension_numbers\22: {\22lhs_contracting_dimensions\22: [\222\22], \22rhs_contracting_dimensions\22: [\221\22], \22lhs_batch_dimensions\22: [\220\22, \221\22], \22rhs_batch_dimensions\22: [\220\22, \222\22]}, \22bmm1_grad_gemm2_dot_dimension_numbers\22: {\22lhs_contracting_dimensions\22: [\223\22], \22rhs_contracting_dimensions\22: [\221\22], \22lhs_batch_dimensions\22: [\220\22, \221\22], \22rhs_batch_dimensions\22: [\220\22, \222\22]}, \22bmm2_grad_gemm1_dot_dimension_numbers\22: {\22lhs_contracting_dimensions\22: [\222\22], \22rhs_contracting_dimensions\22: [\221\22], \22lhs_batch_dimensions\22: [\220\22, \221\22], \22rhs_batch_dimensions\22: [\220\22, \222\22]}, \22bmm2_grad_gemm2_dot_dimension_numbers\22: {\22lhs_contracting_dimensions\22: [\223\22], \22rhs_contracting_dimensions\22: [\223\22], \22lhs_batch_dimensions\22: [\220\22, \222\22], \22rhs_batch_dimensions\22: [\220\22, \222\22]}, \22dropout_rate\22: 0.0, \22seed\22: 42, \22sliding_window_length\22: 0, \22max_seg_per_batch\22: 2, \22is_paged_attention\22: false}}", operand_layouts = [dense<[3, 2, 1, 0]> : tensor<4xindex>, dense<[3, 2, 1, 0]> : tensor<4xindex>, dense<[3, 2, 1, 0]> : tensor<4xindex>, dense<[2, 1, 0]> : tensor<3xindex>, dense<[3, 2, 1, 0]> : tensor<4xindex>, dense<[3, 2, 1, 0]> : tensor<4xindex>, dense<[1, 0]> : tensor<2xindex>, dense<[1, 0]> : tensor<2xindex>, dense<[1, 0]> : tensor<2xindex>, dense<[1, 0]> : tensor<2xindex>], result_layouts = [dense<[3, 1, 2, 0]> : tensor<4xindex>, dense<[3, 1, 2, 0]> : tensor<4xindex>, dense<[3, 1, 2, 0]> : tensor<4xindex>, dense<0> : tensor<1xindex>]} : (tensor<2x6x2x8xf16>, tensor<2x6x2x8xf16>, tensor<2x6x2x8xf16>, tensor<4x2x6xf32>, tensor<2x6x2x8xf16>, tensor<2x6x2x8xf16>, tensor<2x2xi32>, tensor<2x2xi32>, tensor<2x3xi32>, tensor<2x3xi32>) -> (tensor<2x2x6x8xf16>, tensor<2x2x6x8xf16>, tensor<2x2x6x8xf16>, tensor<0xui8>)
    %257 = stablehlo.transpose %256#0, dims = [0, 2, 1, 3] : (tensor<2x2x6x8xf16>) -> tensor<2x6x2x8xf16>
    %258 = stablehlo.transpose %256#1, dims = [0, 2, 1, 3] : (tensor<2x2x6x8xf16>) -> tensor<2x6x2x8xf16>
    %259 = stablehlo.transpose %256#2, dims = [0, 2, 1, 3] : (tensor<2x2x6x8xf16>) -> tensor<2x6x2x8xf16>
    return %128, %257, %258, %259 : tensor<2x6x2x8xf16>, tensor<2x6x2x8xf16>, tensor<2x6x2x8xf16>, tensor<2x6x2x8xf16>
  }
  func.func private @cumsum(%arg0: tensor<4xi1>) -> tensor<4xi32> {
    %0 = stablehlo.convert %arg0 : (tensor<4xi1>) -> tensor<4xi32>
    %1 = call @cumsum_0(%0) : (tensor<4xi32>) -> tensor<4xi32>
    return %1 : tensor<4xi32>
  }
  func.func private @cumsum_0(%arg0: tensor<4xi32>) -> tensor<4xi32> {
    %c = stablehlo.constant dense<0> : tensor<i32>
    %0 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<i32>
    %1 = "stablehlo.reduce_window"(%arg0, %0) <{base_dilations = array<i64: 1>, padding = dense<[[3, 0]]> : tensor<1x2xi64>, window_dilations = array<i64: 1>, window_dimensions = array<i64: 4>, window_strides = array<i64: 1>}> ({
    ^bb0(%arg1: tensor<i32>, %arg2: tensor<i32>):
      %2 = stablehlo.add %arg1, %arg2 : tensor<i32>
      stablehlo.return %2 : tensor<i32>
    }) : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
    return %1 : tensor<4xi32>
  }
  func.func private @clip(%arg0: tensor<4xi32>, %arg1: tensor<i32>) -> tensor<4xi32> {
    %0 = stablehlo.convert %arg1 : tensor<i32>
    %1 = stablehlo.broadcast_in_dim %0, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %2 = stablehlo.maximum %1, %arg0 : tensor<4xi32>
    return %2 : tensor<4xi32>
  }
  func.func private @cumsum_1(%arg0: tensor<4xi32>) -> tensor<4xi32> {
    %0 = call @cumsum_0(%arg0) : (tensor<4xi32>) -> tensor<4xi32>
    return %0 : tensor<4xi32>
  }
  func.func private @floor_divide(%arg0: tensor<4xi32>, %arg1: tensor<i32>) -> tensor<4xi32> {
    %0 = stablehlo.broadcast_in_dim %arg1, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %1 = stablehlo.divide %arg0, %0 : tensor<4xi32>
    %2 = stablehlo.sign %arg0 : tensor<4xi32>
    %3 = stablehlo.sign %arg1 : tensor<i32>
    %4 = stablehlo.broadcast_in_dim %3, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %5 = stablehlo.compare NE, %2, %4, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %6 = stablehlo.broadcast_in_dim %arg1, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %7 = stablehlo.remainder %arg0, %6 : tensor<4xi32>
    %c = stablehlo.constant dense<0> : tensor<i32>
    %8 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %9 = stablehlo.compare NE, %7, %8, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %10 = stablehlo.and %5, %9 : tensor<4xi1>
    %c_0 = stablehlo.constant dense<1> : tensor<i32>
    %11 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %12 = stablehlo.subtract %1, %11 : tensor<4xi32>
    %13 = call @_where(%10, %12, %1) : (tensor<4xi1>, tensor<4xi32>, tensor<4xi32>) -> tensor<4xi32>
    return %13 : tensor<4xi32>
  }
  func.func private @_where(%arg0: tensor<4xi1>, %arg1: tensor<4xi32>, %arg2: tensor<4xi32>) -> tensor<4xi32> {
    %0 = stablehlo.select %arg0, %arg1, %arg2 : tensor<4xi1>, tensor<4xi32>
    return %0 : tensor<4xi32>
  }
  func.func private @remainder(%arg0: tensor<4xi32>, %arg1: tensor<i32>) -> tensor<4xi32> {
    %0 = stablehlo.convert %arg1 : tensor<i32>
    %c = stablehlo.constant dense<0> : tensor<i32>
    %1 = stablehlo.compare EQ, %0, %c, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    %c_0 = stablehlo.constant dense<1> : tensor<i32>
    %2 = call @_where_2(%1, %c_0, %0) : (tensor<i1>, tensor<i32>, tensor<i32>) -> tensor<i32>
    %3 = stablehlo.broadcast_in_dim %2, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %4 = stablehlo.remainder %arg0, %3 : tensor<4xi32>
    %c_1 = stablehlo.constant dense<0> : tensor<i32>
    %5 = stablehlo.broadcast_in_dim %c_1, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %6 = stablehlo.compare NE, %4, %5, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %c_2 = stablehlo.constant dense<0> : tensor<i32>
    %7 = stablehlo.broadcast_in_dim %c_2, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %8 = stablehlo.compare LT, %4, %7, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %c_3 = stablehlo.constant dense<0> : tensor<i32>
    %9 = stablehlo.compare LT, %2, %c_3, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    %10 = stablehlo.broadcast_in_dim %9, dims = [] : (tensor<i1>) -> tensor<4xi1>
    %11 = stablehlo.compare NE, %8, %10, UNSIGNED : (tensor<4xi1>, tensor<4xi1>) -> tensor<4xi1>
    %12 = stablehlo.and %11, %6 : tensor<4xi1>
    %13 = stablehlo.broadcast_in_dim %2, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %14 = stablehlo.add %4, %13 : tensor<4xi32>
    %15 = stablehlo.select %12, %14, %4 : tensor<4xi1>, tensor<4xi32>
    return %15 : tensor<4xi32>
  }
  func.func private @_where_2(%arg0: tensor<i1>, %arg1: tensor<i32>, %arg2: tensor<i32>) -> tensor<i32> {
    %0 = stablehlo.select %arg0, %arg1, %arg2 : tensor<i1>, tensor<i32>
    return %0 : tensor<i32>
  }
  func.func private @_where_3(%arg0: tensor<4xi1>, %arg1: tensor<i32>, %arg2: tensor<4xi32>) -> tensor<4xi32> {
    %0 = stablehlo.convert %arg1 : tensor<i32>
    %1 = stablehlo.broadcast_in_dim %0, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %2 = stablehlo.select %arg0, %1, %arg2 : tensor<4xi1>, tensor<4xi32>
    return %2 : tensor<4xi32>
  }
  func.func private @_take(%arg0: tensor<4xi32>, %arg1: tensor<4xi32>) -> tensor<4xi32> {
    %c = stablehlo.constant dense<0> : tensor<i32>
    %0 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %1 = stablehlo.compare LT, %arg1, %0, SIGNED : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi1>
    %c_0 = stablehlo.constant dense<4> : tensor<i32>
    %2 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %3 = stablehlo.add %arg1, %2 : tensor<4xi32>
    %4 = call @_where(%1, %3, %arg1) : (tensor<4xi1>, tensor<4xi32>, tensor<4xi32>) -> tensor<4xi32>
    %5 = stablehlo.broadcast_in_dim %4, dims = [0] : (tensor<4xi32>) -> tensor<4x1xi32>
    %c_1 = stablehlo.constant dense<3> : tensor<1xi32>
    %c_2 = stablehlo.constant dense<0> : tensor<i32>
    %6 = stablehlo.broadcast_in_dim %c_2, dims = [] : (tensor<i32>) -> tensor<4x1xi32>
    %7 = stablehlo.compare GE, %5, %6, SIGNED : (tensor<4x1xi32>, tensor<4x1xi32>) -> tensor<4x1xi1>
    %8 = stablehlo.broadcast_in_dim %c_1, dims = [1] : (tensor<1xi32>) -> tensor<1x1xi32>
    %9 = stablehlo.broadcast_in_dim %8, dims = [0, 1] : (tensor<1x1xi32>) -> tensor<4x1xi32>
    %10 = stablehlo.compare LE, %5, %9, SIGNED : (tensor<4x1xi32>, tensor<4x1xi32>) -> tensor<4x1xi1>
    %11 = stablehlo.and %7, %10 : tensor<4x1xi1>
    %c_3 = stablehlo.constant dense<true> : tensor<i1>
    %12 = stablehlo.reduce(%11 init: %c_3) applies stablehlo.and across dimensions = [1] : (tensor<4x1xi1>, tensor<i1>) -> tensor<4xi1>
    %13 = "stablehlo.gather"(%arg0, %5) <{dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, indices_are_sorted = false, slice_sizes = array<i64: 1>}> : (tensor<4xi32>, tensor<4x1xi32>) -> tensor<4xi32>
    %c_4 = stablehlo.constant dense<0> : tensor<i32>
    %14 = stablehlo.broadcast_in_dim %c_4, dims = [] : (tensor<i32>) -> tensor<4xi32>
    %15 = stablehlo.select %12, %13, %14 : tensor<4xi1>, tensor<4xi32>
    return %15 : tensor<4xi32>
  }
  func.func private @_where_4(%arg0: tensor<2x3xi1>, %arg1: tensor<2x3xi32>, %arg2: tensor<2x3xi32>) -> tensor<2x3xi32> {
    %0 = stablehlo.select %arg0, %arg1, %arg2 : tensor<2x3xi1>, tensor<2x3xi32>
    return %0 : tensor<2x3xi32>
  }
  func.func private @cumsum_5(%arg0: tensor<6xi1>) -> tensor<6xi32> {
    %0 = stablehlo.convert %arg0 : (tensor<6xi1>) -> tensor<6xi32>
    %1 = call @cumsum_6(%0) : (tensor<6xi32>) -> tensor<6xi32>
    return %1 : tensor<6xi32>
  }
  func.func private @cumsum_6(%arg0: tensor<6xi32>) -> tensor<6xi32> {
    %c = stablehlo.constant dense<0> : tensor<i32>
    %0 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<i32>
    %1 = "stablehlo.reduce_window"(%arg0, %0) <{base_dilations = array<i64: 1>, padding = dense<[[5, 0]]> : tensor<1x2xi64>, window_dilations = array<i64: 1>, window_dimensions = array<i64: 6>, window_strides = array<i64: 1>}> ({
    ^bb0(%arg1: tensor<i32>, %arg2: tensor<i32>):
      %2 = stablehlo.add %arg1, %arg2 : tensor<i32>
      stablehlo.return %2 : tensor<i32>
    }) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    return %1 : tensor<6xi32>
  }
  func.func private @clip_7(%arg0: tensor<6xi32>, %arg1: tensor<i32>) -> tensor<6xi32> {
    %0 = stablehlo.convert %arg1 : tensor<i32>
    %1 = stablehlo.broadcast_in_dim %0, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %2 = stablehlo.maximum %1, %arg0 : tensor<6xi32>
    return %2 : tensor<6xi32>
  }
  func.func private @cumsum_8(%arg0: tensor<6xi32>) -> tensor<6xi32> {
    %0 = call @cumsum_6(%arg0) : (tensor<6xi32>) -> tensor<6xi32>
    return %0 : tensor<6xi32>
  }
  func.func private @floor_divide_9(%arg0: tensor<6xi32>, %arg1: tensor<i32>) -> tensor<6xi32> {
    %0 = stablehlo.broadcast_in_dim %arg1, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %1 = stablehlo.divide %arg0, %0 : tensor<6xi32>
    %2 = stablehlo.sign %arg0 : tensor<6xi32>
    %3 = stablehlo.sign %arg1 : tensor<i32>
    %4 = stablehlo.broadcast_in_dim %3, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %5 = stablehlo.compare NE, %2, %4, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %6 = stablehlo.broadcast_in_dim %arg1, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %7 = stablehlo.remainder %arg0, %6 : tensor<6xi32>
    %c = stablehlo.constant dense<0> : tensor<i32>
    %8 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %9 = stablehlo.compare NE, %7, %8, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %10 = stablehlo.and %5, %9 : tensor<6xi1>
    %c_0 = stablehlo.constant dense<1> : tensor<i32>
    %11 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %12 = stablehlo.subtract %1, %11 : tensor<6xi32>
    %13 = call @_where_10(%10, %12, %1) : (tensor<6xi1>, tensor<6xi32>, tensor<6xi32>) -> tensor<6xi32>
    return %13 : tensor<6xi32>
  }
  func.func private @_where_10(%arg0: tensor<6xi1>, %arg1: tensor<6xi32>, %arg2: tensor<6xi32>) -> tensor<6xi32> {
    %0 = stablehlo.select %arg0, %arg1, %arg2 : tensor<6xi1>, tensor<6xi32>
    return %0 : tensor<6xi32>
  }
  func.func private @remainder_11(%arg0: tensor<6xi32>, %arg1: tensor<i32>) -> tensor<6xi32> {
    %0 = stablehlo.convert %arg1 : tensor<i32>
    %c = stablehlo.constant dense<0> : tensor<i32>
    %1 = stablehlo.compare EQ, %0, %c, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    %c_0 = stablehlo.constant dense<1> : tensor<i32>
    %2 = call @_where_2(%1, %c_0, %0) : (tensor<i1>, tensor<i32>, tensor<i32>) -> tensor<i32>
    %3 = stablehlo.broadcast_in_dim %2, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %4 = stablehlo.remainder %arg0, %3 : tensor<6xi32>
    %c_1 = stablehlo.constant dense<0> : tensor<i32>
    %5 = stablehlo.broadcast_in_dim %c_1, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %6 = stablehlo.compare NE, %4, %5, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %c_2 = stablehlo.constant dense<0> : tensor<i32>
    %7 = stablehlo.broadcast_in_dim %c_2, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %8 = stablehlo.compare LT, %4, %7, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %c_3 = stablehlo.constant dense<0> : tensor<i32>
    %9 = stablehlo.compare LT, %2, %c_3, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    %10 = stablehlo.broadcast_in_dim %9, dims = [] : (tensor<i1>) -> tensor<6xi1>
    %11 = stablehlo.compare NE, %8, %10, UNSIGNED : (tensor<6xi1>, tensor<6xi1>) -> tensor<6xi1>
    %12 = stablehlo.and %11, %6 : tensor<6xi1>
    %13 = stablehlo.broadcast_in_dim %2, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %14 = stablehlo.add %4, %13 : tensor<6xi32>
    %15 = stablehlo.select %12, %14, %4 : tensor<6xi1>, tensor<6xi32>
    return %15 : tensor<6xi32>
  }
  func.func private @_where_12(%arg0: tensor<6xi1>, %arg1: tensor<i32>, %arg2: tensor<6xi32>) -> tensor<6xi32> {
    %0 = stablehlo.convert %arg1 : tensor<i32>
    %1 = stablehlo.broadcast_in_dim %0, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %2 = stablehlo.select %arg0, %1, %arg2 : tensor<6xi1>, tensor<6xi32>
    return %2 : tensor<6xi32>
  }
  func.func private @_take_13(%arg0: tensor<6xi32>, %arg1: tensor<6xi32>) -> tensor<6xi32> {
    %c = stablehlo.constant dense<0> : tensor<i32>
    %0 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %1 = stablehlo.compare LT, %arg1, %0, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %c_0 = stablehlo.constant dense<6> : tensor<i32>
    %2 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %3 = stablehlo.add %arg1, %2 : tensor<6xi32>
    %4 = call @_where_10(%1, %3, %arg1) : (tensor<6xi1>, tensor<6xi32>, tensor<6xi32>) -> tensor<6xi32>
    %5 = stablehlo.broadcast_in_dim %4, dims = [0] : (tensor<6xi32>) -> tensor<6x1xi32>
    %c_1 = stablehlo.constant dense<5> : tensor<1xi32>
    %c_2 = stablehlo.constant dense<0> : tensor<i32>
    %6 = stablehlo.broadcast_in_dim %c_2, dims = [] : (tensor<i32>) -> tensor<6x1xi32>
    %7 = stablehlo.compare GE, %5, %6, SIGNED : (tensor<6x1xi32>, tensor<6x1xi32>) -> tensor<6x1xi1>
    %8 = stablehlo.broadcast_in_dim %c_1, dims = [1] : (tensor<1xi32>) -> tensor<1x1xi32>
    %9 = stablehlo.broadcast_in_dim %8, dims = [0, 1] : (tensor<1x1xi32>) -> tensor<6x1xi32>
    %10 = stablehlo.compare LE, %5, %9, SIGNED : (tensor<6x1xi32>, tensor<6x1xi32>) -> tensor<6x1xi1>
    %11 = stablehlo.and %7, %10 : tensor<6x1xi1>
    %c_3 = stablehlo.constant dense<true> : tensor<i1>
    %12 = stablehlo.reduce(%11 init: %c_3) applies stablehlo.and across dimensions = [1] : (tensor<6x1xi1>, tensor<i1>) -> tensor<6xi1>
    %13 = "stablehlo.gather"(%arg0, %5) <{dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, indices_are_sorted = false, slice_sizes = array<i64: 1>}> : (tensor<6xi32>, tensor<6x1xi32>) -> tensor<6xi32>
    %c_4 = stablehlo.constant dense<12> : tensor<i32>
    %14 = stablehlo.broadcast_in_dim %c_4, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %15 = stablehlo.select %12, %13, %14 : tensor<6xi1>, tensor<6xi32>
    return %15 : tensor<6xi32>
  }
}
